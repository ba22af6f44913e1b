#include "os/background-worker.hpp"

#include <pthread.h>
#include <unistd.h>

#include <utility>

namespace vmfork {
namespace {

constexpr auto kSupervisionPeriod = std::chrono::milliseconds(100);
// The worker stands back only this long after it was last idle or finished a job, and only with few jobs.
constexpr auto kPatience = std::chrono::milliseconds(400);
constexpr size_t kMaxRestingJobs = 2;
// With no CPU to spare, all that it got would be taken from starting children, so it waits longer for them.
constexpr auto kStarvedPatience = std::chrono::seconds(5);

bool setPolicy(pthread_t thread, int policy) {
  const sched_param parameters{};
  return ::pthread_setschedparam(thread, policy, &parameters) == 0;
}

// Leaving SCHED_IDLE takes a privilege. Without it, busy guests could hold a job back for ever.
bool mayLeaveIdle() {
  bool allowed = false;
  std::thread([&] {
    // Lowering a nice value takes the same privilege, and trying that cannot strand this thread.
    errno = 0;
    allowed = ::nice(1) != -1 && (::nice(-1) != -1 || errno == 0);
  }).join();
  return allowed;
}

}  // namespace

BackgroundWorker::BackgroundWorker(Timers& timers)
    : timers_(timers), mayIdle_(mayLeaveIdle()), thread_([this] { work(); }) {}

void BackgroundWorker::add(std::unique_ptr<Job> job) {
  const std::lock_guard lock(mutex_);
  if (stopped_) return;
  jobs_.push_back(std::move(job));
  if (unfinished_++ == 0) patienceEnd_ = Clock::now() + kPatience;
  if (!std::exchange(supervised_, true)) {
    starved_ = false;
    lastCpuTime_ = cpuTime();
    applyPriority();
    timers_.after(kSupervisionPeriod, [this] { supervise(); });
  }
  wake_.notify_one();
}

BackgroundWorker::Haste BackgroundWorker::hurry() {
  const auto count = [this](int change) {
    const std::lock_guard lock(mutex_);
    hurries_ += change;
    applyPriority();
    wake_.notify_one();
  };
  count(1);
  return {this, [count](void*) { count(-1); }};
}

void BackgroundWorker::standBack(Clock::duration duration) {
  const Clock::time_point until = Clock::now() + duration;
  if (until > standBackUntil_.load(std::memory_order_relaxed)) {
    standBackUntil_.store(until, std::memory_order_relaxed);
  }
}

void BackgroundWorker::stop() {
  const Haste haste = hurry();
  std::deque<std::unique_ptr<Job>> dropped;
  {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
    dropped.swap(jobs_);
  }
  wake_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void BackgroundWorker::work() {
  ::pthread_setname_np(::pthread_self(), "vmfork-drain");
  std::unique_ptr<Job> job;
  for (bool finished = false;;) {
    {
      std::unique_lock lock(mutex_);
      if (finished) {
        --unfinished_;
        patienceEnd_ = Clock::now() + kPatience;
      }
      if (job && !stopped_) jobs_.push_back(std::move(job));
      wake_.wait(lock, [this] { return stopped_ || !jobs_.empty(); });
      while (const auto end = restEnd()) {
        hasRested_ = true;
        wake_.wait_until(lock, *end);
      }
      if (stopped_) return;
      job = std::move(jobs_.front());
      jobs_.pop_front();
    }
    finished = !job->step();
    if (finished) job.reset();
    // Without idle priority, this is what lets a waiting vCPU or fault thread in.
    if (!mayIdle_) ::sched_yield();
  }
}

std::optional<Clock::time_point> BackgroundWorker::restEnd() const {
  if (stopped_ || hurries_ > 0 || unfinished_ > kMaxRestingJobs) return std::nullopt;
  const Clock::time_point wanted = standBackUntil_.load(std::memory_order_relaxed);
  const Clock::time_point end = starved_
                                    ? std::min(patienceEnd_ + kStarvedPatience, wanted + kSupervisionPeriod)
                                    : std::min(patienceEnd_, wanted);
  return end > Clock::now() ? std::optional(end) : std::nullopt;
}

void BackgroundWorker::supervise() {
  const std::lock_guard lock(mutex_);
  supervised_ = unfinished_ > 0 && !stopped_;
  if (!supervised_) return;
  const Clock::duration now = cpuTime();
  starved_ = !std::exchange(hasRested_, false) && !starved_ && now - lastCpuTime_ < kSupervisionPeriod / 20;
  lastCpuTime_ = now;
  applyPriority();
  timers_.after(kSupervisionPeriod, [this] { supervise(); });
}

void BackgroundWorker::applyPriority() {
  const int policy = mayIdle_ && hurries_ == 0 && !starved_ ? SCHED_IDLE : SCHED_BATCH;
  if (!stopped_ && policy != policy_ && setPolicy(thread_.native_handle(), policy)) policy_ = policy;
}

Clock::duration BackgroundWorker::cpuTime() {
  clockid_t clock{};
  return ::pthread_getcpuclockid(thread_.native_handle(), &clock) == 0 ? timeOn(clock) : Clock::duration();
}

}  // namespace vmfork
