#pragma once

#include "disks/control.hpp"

namespace vmfork::disks {

// The threads that serve guests. One does all the work while it keeps up, since passing requests between
// threads costs more than serving them. A watcher calls in another whenever a request finds nobody free.
// They never end, so the process must end without destroying this.
class Workers {
 public:
  Workers(int device, const Control& control);

 private:
  void work();
  void rest();
  void watch();
  void callWorker();
  bool hasRequest(int timeoutMs) const;

  const int device_;
  const Control& control_;
  std::atomic<unsigned> listening_ = 0;
  std::atomic<bool> wasActive_ = false;
  std::mutex mutex_;
  std::condition_variable called_;
  unsigned threads_ = 0;
  unsigned resting_ = 0;
  unsigned calls_ = 0;
};

}  // namespace vmfork::disks
