#include "os/threads.hpp"

#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>
#include <utility>

namespace vmfork {
namespace {

constexpr auto kIdleLife = std::chrono::seconds(10);

}  // namespace

Clock::duration timeOn(clockid_t clock) {
  timespec time{};
  ::clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

unsigned cpuCount() {
  cpu_set_t cpus;
  return ::sched_getaffinity(::getpid(), sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus) : CPU_SETSIZE;
}

void nameThread(const char* name) {
  ::pthread_setname_np(::pthread_self(), name);
}

void setSlice(pid_t thread, Slice slice) {
  // Zero is the kernel's default.
  const uint64_t nanoseconds = slice == Slice::Short ? 100'000 : 0;
  if ((::sched_getscheduler(thread) & ~SCHED_RESET_ON_FORK) != SCHED_OTHER) return;
  // The first version of struct sched_attr, which glibc does not declare.
  struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t sliceNanoseconds, deadline, period;
  } attributes{sizeof attributes, SCHED_OTHER, 0, ::getpriority(PRIO_PROCESS, thread), 0, nanoseconds, 0, 0};
  // The flag resets the slice in the threads and processes that this one starts.
  attributes.flags = 1;  // SCHED_FLAG_RESET_ON_FORK
  ::syscall(SYS_sched_setattr, thread, &attributes, 0);
}

void Bursts::breakIfDue() {
  if (Clock::now() < end_) return;
  // Unlike a yield, a sleep does not cost a tick, and its end moves the thread to an idle CPU.
  std::this_thread::sleep_for(std::chrono::microseconds(1));
  end_ = Clock::now() + kLength;
}

void TaskPool::post(Task task) {
  {
    const std::lock_guard lock(mutex_);
    if (stopped_) return;
    if (idle_ <= tasks_.size() && threads_.size() < maxThreads_) {
      try {
        threads_.emplace_back([this] { work(); });
      } catch (const std::system_error&) {
        if (threads_.empty()) throw;
      }
    }
    tasks_.push_back(std::move(task));
  }
  wake_.notify_one();
}

void TaskPool::stop() {
  std::deque<Task> dropped;
  {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
    dropped.swap(tasks_);
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
  if (retired_.joinable()) retired_.join();
}

void TaskPool::work() {
  nameThread(name_);
  while (const Task task = next()) task();
}

// Gives nothing when the calling thread is to end.
Task TaskPool::next() {
  const auto isWanted = [this] { return stopped_ || !tasks_.empty(); };
  std::unique_lock lock(mutex_);
  ++idle_;
  if (threads_.size() > 1) wake_.wait_for(lock, kIdleLife, isWanted);
  if (threads_.size() == 1) wake_.wait(lock, isWanted);
  --idle_;
  if (stopped_) return {};
  if (!tasks_.empty()) {
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }
  const auto self = std::ranges::find(threads_, std::this_thread::get_id(), &std::thread::get_id);
  std::thread previous = std::exchange(retired_, std::move(*self));
  threads_.erase(self);
  lock.unlock();
  if (previous.joinable()) previous.join();
  return {};
}

void Timers::after(Clock::duration delay, Task task) {
  const std::lock_guard lock(mutex_);
  if (stopped_) return;
  const auto added = tasks_.emplace(Clock::now() + delay, std::move(task));
  if (added == tasks_.begin()) wake_.notify_one();
}

void Timers::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
  }
  wake_.notify_one();
  if (thread_.joinable()) thread_.join();
  tasks_.clear();
}

void Timers::work() {
  nameThread("vmfork-timer");
  std::unique_lock lock(mutex_);
  while (!stopped_) {
    if (tasks_.empty()) {
      wake_.wait(lock);
    } else if (const Clock::time_point due = tasks_.begin()->first; due > Clock::now()) {
      wake_.wait_until(lock, due);
    } else {
      Task task = std::move(tasks_.extract(tasks_.begin()).mapped());
      lock.unlock();
      std::exchange(task, nullptr)();
      lock.lock();
    }
  }
}

}  // namespace vmfork
