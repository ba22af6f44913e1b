#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>

#include "os/error.hpp"

namespace vmfork::disks {

// Objects by the numbers that the library gives them. Any thread may use it.
template <typename Object>
class Table {
 public:
  using Pointer = std::shared_ptr<Object>;

  void add(uint64_t id, Pointer object) {
    const std::lock_guard lock(mutex_);
    objects_.emplace(id, std::move(object));
  }

  Pointer get(uint64_t id) const {
    const std::lock_guard lock(mutex_);
    if (const auto found = objects_.find(id); found != objects_.end()) return found->second;
    throw Error("CLOSED", "This disk is closed. Use it before calling close().", "lookup", ENOENT);
  }

  // The object is freed outside the lock.
  Pointer remove(uint64_t id) {
    const std::lock_guard lock(mutex_);
    const auto entry = objects_.extract(id);
    return entry ? std::move(entry.mapped()) : nullptr;
  }

 private:
  mutable std::mutex mutex_;
  std::unordered_map<uint64_t, Pointer> objects_;
};

}  // namespace vmfork::disks
