#pragma once

#include <poll.h>

#include <algorithm>
#include <set>
#include <vector>

#include "agent/system.hpp"

namespace vmfork::agent {

// What one turn of the event loop waits for.
class Waits {
 public:
  void add(int fd, short events) {
    if (fd >= 0) watched_.push_back({.fd = fd, .events = events, .revents = 0});
  }
  void until(Clock::time_point deadline) { deadline_ = std::min(deadline_, deadline); }

  void wait() {
    int timeoutMs = -1;
    if (deadline_ != Clock::time_point::max()) {
      const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline_ - Clock::now());
      timeoutMs = static_cast<int>(std::clamp<int64_t>(left.count(), 0, INT32_MAX));
    }
    if (poll(watched_.data(), watched_.size(), timeoutMs) <= 0) return;
    for (const pollfd& entry : watched_) {
      if (entry.revents != 0) ready_.insert(entry.fd);
    }
  }
  bool isReady(int fd) const { return ready_.contains(fd); }

 private:
  std::vector<pollfd> watched_;
  std::set<int> ready_;
  Clock::time_point deadline_ = Clock::time_point::max();
};

}  // namespace vmfork::agent
