#pragma once

#include <atomic>
#include <memory>

#include "os/threads.hpp"

namespace vmfork {

// Gives the thread that made it idle priority, but only while that thread has a CPU to itself. Threads that
// wake then take its CPU and not a busy vCPU's. On a busy host it would starve holding locks that others
// need.
class IdlePriority {
 public:
  explicit IdlePriority(Timers& timers);
  IdlePriority(const IdlePriority&) = delete;
  IdlePriority& operator=(const IdlePriority&) = delete;
  ~IdlePriority() { leave(); }

  // For between two steps of work that nobody waits for.
  void review();
  // For before a sleep, and before work that somebody waits for.
  void leave();

 private:
  // One stretch of time at idle priority. The timer's thread can end it too.
  struct Stretch {
    pid_t thread = 0;
    clockid_t clock{};
    std::atomic<bool> isOver = false;
    std::atomic<bool> hasStarved = false;
  };

  static void watch(Timers& timers, const std::shared_ptr<Stretch>& stretch);
  void enter();

  Timers& timers_;
  const bool isAllowed_;
  std::shared_ptr<Stretch> stretch_;
  Clock::time_point since_;  // zero when no measurement is under way
  Clock::duration cpuTimeThen_{};
};

}  // namespace vmfork
