#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <optional>

#include "os/error.hpp"
#include "os/threads.hpp"

namespace vmfork {

// Long work that is cut into short steps.
class Job {
 public:
  enum class Next { Step, RetrySoon, Done };

  virtual ~Job() = default;
  // It must not throw.
  virtual Next step() = 0;
};

// Jobs that share one priority, and never run at the same time.
class JobGroup {
 public:
  // Leaves the CPUs to others for a while, within limits, unless the group is hurried. Idle priority would
  // not do: the kernel moves no waiting thread to a CPU that runs anything.
  void standBack(Clock::duration duration);
  // The same for a guest that starts. Those limits count from now, unless the job has waited very long.
  void standBackAnew(Clock::duration duration);
  // Not counting those that must be tried again.
  uint64_t steps() const { return steps_; }

 private:
  friend class Scheduler;

  std::atomic<Clock::time_point> standBackUntil_{};
  std::atomic<Clock::time_point> renewedAt_{};
  std::atomic<uint64_t> renewals_ = 0;
  std::atomic<uint64_t> steps_ = 0;
  // Guarded by the scheduler's lock.
  size_t unfinished_ = 0;
  size_t hurries_ = 0;
  bool isRunning_ = false;
};

using JobGroupPtr = std::shared_ptr<JobGroup>;

// Runs jobs side by side, a step at a time, on as many threads as there are CPUs. It calls no job under its
// lock.
class Scheduler {
 public:
  // What it stands for lasts as long as it does.
  using Token = std::shared_ptr<void>;

  explicit Scheduler(const Reporter& reporter) : report(reporter) {}
  ~Scheduler() { stop(); }

  // The job takes no step while the group `after`, which may be null, has any that is unfinished.
  void add(std::unique_ptr<Job> job, JobGroupPtr group, JobGroupPtr after);
  // For when somebody waits: these groups go first, and do not stand back.
  Token hurry(std::vector<JobGroupPtr> groups);
  void stop();

  // For tests: returns when no job runs, and none does but through stepEach.
  Token hold();
  void stepEach();

  const Reporter& report;

 private:
  struct Entry {
    std::unique_ptr<Job> job;
    JobGroupPtr group;
    JobGroupPtr after;
    Clock::time_point addedAt;
    unsigned cpus;
    Clock::time_point retryAt;

    bool isHurried() const { return group->hurries_ > 0; }
    // Nothing while it waits for another job.
    std::optional<Clock::time_point> dueAt() const;
  };
  using Entries = std::list<Entry>;

  void work();
  Entries::iterator choose(Clock::time_point& soonest);
  void step(Entries::iterator chosen, std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;
  std::condition_variable changed_;
  Entries waiting_;  // in the order of their turns
  std::vector<std::thread> threads_;
  size_t running_ = 0;
  size_t holds_ = 0;
  size_t turns_ = 0;
  bool stopped_ = false;
};

}  // namespace vmfork
