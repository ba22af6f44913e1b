#pragma once

#include <mutex>
#include <set>

#include "pages/geometry.hpp"

namespace vmfork {

// The pages whose faults are left unanswered for now, which holds up threads of the guest and none of ours.
// Waking a page wakes all who wait for it, so each needs one wake-up, however often it faults.
class ParkedFaults {
 public:
  // Returns whether the caller must arrange that wake-up.
  bool add(PageNumber page) {
    const std::lock_guard lock(mutex_);
    return pages_.insert(page).second;
  }

  // Called before the wake-up, so that a fault that follows it arranges the next.
  void remove(PageNumber page) {
    const std::lock_guard lock(mutex_);
    pages_.erase(page);
  }

  std::set<PageNumber> all() {
    const std::lock_guard lock(mutex_);
    return pages_;
  }

 private:
  std::mutex mutex_;
  std::set<PageNumber> pages_;
};

}  // namespace vmfork
