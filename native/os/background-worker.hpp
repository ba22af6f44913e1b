#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "os/threads.hpp"

namespace vmfork {

// Long work that is cut into short steps.
class Job {
 public:
  virtual ~Job() = default;
  // Returns whether more is left. It must not throw.
  virtual bool step() = 0;
};

// Runs jobs in turns, on CPU time that the guests leave. On a host with none left it
// competes for half of the time instead, so that jobs always end.
class BackgroundWorker {
 public:
  // While one of these lives, somebody waits for a job and the worker runs at normal priority.
  using Haste = std::shared_ptr<void>;

  explicit BackgroundWorker(Timers& timers);
  ~BackgroundWorker() { stop(); }

  void add(std::unique_ptr<Job> job);
  Haste hurry();
  // Leaves the CPUs idle for a while, within limits, unless hurried. Idle priority is not enough: the
  // scheduler moves no waiting thread to a CPU that runs anything, so it waits a tick behind a busy vCPU.
  void standBack(Clock::duration duration);
  void stop();

 private:
  void work();
  std::optional<Clock::time_point> restEnd() const;
  void supervise();
  void applyPriority();
  Clock::duration cpuTime();

  Timers& timers_;
  const bool mayIdle_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::unique_ptr<Job>> jobs_;
  size_t unfinished_ = 0;
  size_t hurries_ = 0;
  bool supervised_ = false;
  bool starved_ = false;
  bool stopped_ = false;
  int policy_ = SCHED_OTHER;
  Clock::duration lastCpuTime_{};
  std::atomic<Clock::time_point> standBackUntil_{};
  Clock::time_point patienceEnd_;
  bool hasRested_ = false;
  std::thread thread_;
};

}  // namespace vmfork
