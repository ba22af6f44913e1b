#include "os/idle-queue.hpp"

#include <sched.h>
#include <sys/eventfd.h>

#include <utility>

#include "os/error.hpp"

namespace vmfork {
namespace {

// Longer than a vCPU leaves its CPU when it only waits for a fault.
constexpr auto kQuietTime = std::chrono::microseconds(100);
constexpr auto kPreemption = std::chrono::microseconds(20);

void awaitQuiet(const Cancelled& cancelled) {
  Clock::time_point last = Clock::now();
  for (Clock::time_point since = last; last - since < kQuietTime && !cancelled;) {
    const Clock::time_point now = Clock::now();
    if (now - last > kPreemption) since = now;
    last = now;
  }
}

}  // namespace

IdleQueue::~IdleQueue() {
  isStopping_ = true;
  asked_.release();
  if (thread_.joinable()) thread_.join();
}

void IdleQueue::post(Clock::time_point deadline, Task task) {
  const std::lock_guard lock(mutex_);
  start();
  tasks_.emplace(deadline, std::move(task));
  timers_.after(deadline - Clock::now(), [this] { runOverdue(); });
  if (!std::exchange(isAsking_, true)) asked_.release();
}

void IdleQueue::start() {
  if (!idleEvent_) {
    Descriptor event(check(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd"));
    poller_.watch(event.get(), [this] {
      runFirst();
      return true;
    });
    idleEvent_ = std::move(event);
  }
  if (!thread_.joinable()) thread_ = std::thread([this] { signalWhenIdle(); });
}

// This thread can go without a CPU for long, so it takes no lock, and leaves the tasks to another.
void IdleQueue::signalWhenIdle() {
  nameThread("vmfork-idle");
  const sched_param none{};
  ::sched_setscheduler(0, SCHED_IDLE, &none);
  for (asked_.acquire(); !isStopping_; asked_.acquire()) {
    awaitQuiet(isStopping_);
    ::eventfd_write(idleEvent_.get(), 1);
  }
}

void IdleQueue::runFirst() {
  std::unique_lock lock(mutex_);
  eventfd_t count = 0;
  ::eventfd_read(idleEvent_.get(), &count);
  isAsking_ = !tasks_.empty();
  if (!isAsking_) return;
  const auto first = tasks_.extract(tasks_.begin());
  lock.unlock();
  first.mapped()();
  asked_.release();
}

void IdleQueue::runOverdue() {
  std::unique_lock lock(mutex_);
  while (!tasks_.empty() && tasks_.begin()->first <= Clock::now()) {
    const auto first = tasks_.extract(tasks_.begin());
    lock.unlock();
    first.mapped()();
    lock.lock();
  }
}

}  // namespace vmfork
