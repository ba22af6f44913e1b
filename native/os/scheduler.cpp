#include "os/scheduler.hpp"

#include <algorithm>

namespace vmfork {
namespace {

// Every so many turns go to the job that has waited longest, so that hurried ones cannot starve it.
constexpr size_t kFairTurn = 4;
constexpr auto kRetryDelay = std::chrono::milliseconds(20);
constexpr auto kMaxPatience = std::chrono::milliseconds(5000);
// A thread that wakes while all CPUs are busy may land on a guest's. It works in bursts for this long.
constexpr auto kSettlingTime = std::chrono::milliseconds(10);

// How long a job may stand back for guests that leave it a CPU.
constexpr auto kShortPatience = std::chrono::milliseconds(400);

}  // namespace

void JobGroup::standBack(Clock::duration duration) {
  const Clock::time_point until = Clock::now() + duration;
  if (until > standBackUntil_.load(std::memory_order_relaxed)) {
    standBackUntil_.store(until, std::memory_order_relaxed);
  }
}

void JobGroup::standBackAnew(Clock::duration duration) {
  renewedAt_.store(Clock::now(), std::memory_order_relaxed);
  renewals_.fetch_add(1, std::memory_order_relaxed);
  standBack(duration);
}

std::optional<Clock::time_point> Scheduler::Entry::dueAt() const {
  if (group->isRunning_ || (after && after->unfinished_ > 0)) return std::nullopt;
  if (isHurried()) return retryAt;
  const Clock::time_point start = std::max(addedAt, group->renewedAt_.load(std::memory_order_relaxed));
  // With a guest for each CPU, all that the job got would be taken from them.
  const bool isCrowded = cpus == 1 || group->renewals_.load(std::memory_order_relaxed) >= cpus;
  const Clock::duration patience = isCrowded ? kMaxPatience : kShortPatience;
  const Clock::time_point patienceEnd = std::min(start + patience, addedAt + kMaxPatience);
  return std::max(retryAt, std::min(patienceEnd, group->standBackUntil_.load(std::memory_order_relaxed)));
}

void Scheduler::add(std::unique_ptr<Job> job, JobGroupPtr group, JobGroupPtr after) {
  const std::lock_guard lock(mutex_);
  if (stopped_) return;
  // A second thread on one CPU goes on while the first waits for a disk.
  if (threads_.size() <= std::min<size_t>(waiting_.size() + running_, std::max(cpuCount(), 2U) - 1)) {
    try {
      threads_.emplace_back([this] { work(); });
    } catch (...) {
      if (threads_.empty()) throw;
    }
  }
  waiting_.push_back({std::move(job), std::move(group), std::move(after), Clock::now(), cpuCount(), {}});
  ++waiting_.back().group->unfinished_;
  changed_.notify_one();
}

Scheduler::Token Scheduler::hurry(std::vector<JobGroupPtr> groups) {
  const auto count = [this, groups = std::move(groups)](int change) {
    const std::lock_guard lock(mutex_);
    for (const JobGroupPtr& group : groups) group->hurries_ += change;
    if (change > 0 && !waiting_.empty()) changed_.notify_all();
  };
  count(1);
  return {this, [count](void*) { count(-1); }};
}

void Scheduler::stop() {
  Entries dropped;
  std::unique_lock lock(mutex_);
  stopped_ = true;
  changed_.notify_all();
  std::vector<std::thread> threads = std::move(threads_);
  lock.unlock();
  for (std::thread& thread : threads) thread.join();
  lock.lock();
  dropped.swap(waiting_);
}

Scheduler::Token Scheduler::hold() {
  std::unique_lock lock(mutex_);
  ++holds_;
  changed_.wait(lock, [this] { return running_ == 0; });
  return {this, [this](void*) {
            const std::lock_guard relock(mutex_);
            --holds_;
            changed_.notify_all();
          }};
}

void Scheduler::stepEach() {
  std::unique_lock lock(mutex_);
  for (size_t left = waiting_.size(); left > 0 && !waiting_.empty(); --left) {
    if (waiting_.front().dueAt()) {
      step(waiting_.begin(), lock);
    } else {
      waiting_.splice(waiting_.end(), waiting_, waiting_.begin());
    }
  }
  // The hold may have ended meanwhile.
  changed_.notify_all();
}

void Scheduler::work() {
  nameThread("vmfork-drain");
  std::unique_lock lock(mutex_);
  Bursts bursts;
  for (Clock::time_point wokeAt = Clock::now(); !stopped_;) {
    auto soonest = Clock::time_point::max();
    if (const auto chosen = choose(soonest); chosen != waiting_.end()) {
      step(chosen, lock);
      if (Clock::now() > wokeAt + kSettlingTime) continue;
      lock.unlock();
      bursts.breakIfDue();
      lock.lock();
      continue;
    }
    if (soonest == Clock::time_point::max()) {
      changed_.wait(lock);
    } else {
      changed_.wait_until(lock, soonest);
    }
    wokeAt = Clock::now();
  }
}

Scheduler::Entries::iterator Scheduler::choose(Clock::time_point& soonest) {
  auto first = waiting_.end();
  if (holds_ > 0) return first;
  const Clock::time_point now = Clock::now();
  for (auto entry = waiting_.begin(); entry != waiting_.end(); ++entry) {
    const auto due = entry->dueAt();
    if (!due) continue;
    if (*due > now) {
      soonest = std::min(soonest, *due);
    } else if (entry->isHurried() || turns_ % kFairTurn == 0) {
      return entry;
    } else if (first == waiting_.end()) {
      first = entry;
    }
  }
  return first;
}

void Scheduler::step(Entries::iterator chosen, std::unique_lock<std::mutex>& lock) {
  Entries taken;
  taken.splice(taken.end(), waiting_, chosen);
  Entry& entry = taken.front();
  entry.group->isRunning_ = true;
  ++running_;
  ++turns_;
  lock.unlock();

  const Job::Next next = entry.job->step();
  if (next != Job::Next::RetrySoon) ++entry.group->steps_;
  if (next == Job::Next::Done) entry.job.reset();

  lock.lock();
  --running_;
  entry.group->isRunning_ = false;
  if (next == Job::Next::RetrySoon) entry.retryAt = Clock::now() + kRetryDelay;
  if (next == Job::Next::Done) {
    --entry.group->unfinished_;
  } else {
    waiting_.splice(waiting_.end(), taken);
  }
  // A thread that sleeps knows nothing of this job, and this thread may take another next.
  if (holds_ > 0 || waiting_.size() > 1) changed_.notify_all();
}

}  // namespace vmfork
