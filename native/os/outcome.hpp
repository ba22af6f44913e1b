#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "os/error.hpp"

namespace vmfork {

// How something ended, decided once and told to listeners whenever they come.
class Outcome {
 public:
  using Failure = std::optional<Error>;
  using Listener = std::function<void(const Failure&)>;

  void listen(Listener listener) {
    std::unique_lock lock(mutex_);
    if (!decided_) return listeners_.push_back(std::move(listener));
    lock.unlock();
    listener(failure_);
  }

  // Returns whether it is decided.
  bool waitFor(std::chrono::nanoseconds timeout) {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, timeout, [this] { return decided_; });
  }

  void decide(const Failure& failure) {
    std::vector<Listener> listeners;
    {
      const std::lock_guard lock(mutex_);
      if (decided_) return;
      decided_ = true;
      failure_ = failure;
      listeners.swap(listeners_);
      changed_.notify_all();
    }
    for (const Listener& listener : listeners) listener(failure);
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool decided_ = false;
  Failure failure_;
  std::vector<Listener> listeners_;
};

}  // namespace vmfork
