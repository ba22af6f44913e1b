#include "os/idle-priority.hpp"

#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <utility>

namespace vmfork {
namespace {

constexpr auto kPeriod = std::chrono::milliseconds(10);

// Not pthread_setschedparam, which takes a lock that a starved thread may hold.
void setPolicy(pid_t thread, int policy) {
  const sched_param parameters{};
  ::sched_setscheduler(thread, policy, &parameters);
}

// Leaving idle priority takes the same privilege as lowering a nice value, which is safe to try.
bool mayLeaveIdle() {
  const int nice = ::getpriority(PRIO_PROCESS, 0);
  return ::setpriority(PRIO_PROCESS, 0, nice - 1) == 0 && ::setpriority(PRIO_PROCESS, 0, nice) == 0;
}

}  // namespace

IdlePriority::IdlePriority(Timers& timers) : timers_(timers), isAllowed_(mayLeaveIdle()) {
  // A batch thread that wakes takes no CPU from a running one.
  setPolicy(0, SCHED_BATCH);
}

void IdlePriority::review() {
  if (stretch_ && stretch_->hasStarved) leave();
  const Clock::time_point now = Clock::now();
  if (!isAllowed_ || stretch_ || now - since_ < kPeriod) return;
  const Clock::duration cpuTime = timeOn(CLOCK_THREAD_CPUTIME_ID);
  if (10 * (cpuTime - cpuTimeThen_) > 9 * (now - since_)) enter();
  since_ = now;
  cpuTimeThen_ = cpuTime;
}

void IdlePriority::enter() {
  stretch_ = std::make_shared<Stretch>();
  stretch_->thread = ::gettid();
  ::pthread_getcpuclockid(::pthread_self(), &stretch_->clock);
  watch(timers_, stretch_);
  setPolicy(0, SCHED_IDLE);
}

void IdlePriority::leave() {
  since_ = {};
  if (!stretch_) return;
  setPolicy(0, SCHED_BATCH);
  std::exchange(stretch_, nullptr)->isOver = true;
}

void IdlePriority::watch(Timers& timers, const std::shared_ptr<Stretch>& stretch) {
  timers.after(kPeriod, [&timers, stretch, before = timeOn(stretch->clock)] {
    if (stretch->isOver) return;
    if (timeOn(stretch->clock) - before < kPeriod / 4) {
      setPolicy(stretch->thread, SCHED_BATCH);
      stretch->hasStarved = true;
    }
    // Even after that, since the thread may have been held up just before it took idle priority.
    watch(timers, stretch);
  });
}

}  // namespace vmfork
