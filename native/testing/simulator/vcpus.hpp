#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>

#include "testing/probe/machine.hpp"

namespace vmfork::simulator {

// A thread for each vCPU. They start paused, stop only between two steps, and end with the process.
class Vcpus {
 public:
  using Step = std::function<probe::Activity(uint32_t cpu)>;

  void start(uint32_t count, Step step);
  // Fails if a step takes more than 30 seconds, as one whose page fault is never served does.
  void pause();
  void resume();
  bool isPaused() const { return isPaused_; }
  // Ends the wait of idle vCPUs.
  void wake();

 private:
  [[noreturn]] void run(uint32_t cpu);

  Step step_;
  std::mutex mutex_;
  std::condition_variable woken_;
  std::condition_variable allStopped_;
  std::atomic<bool> isPaused_ = true;
  std::atomic<uint64_t> wakes_ = 0;
  uint32_t stepping_ = 0;
};

}  // namespace vmfork::simulator
