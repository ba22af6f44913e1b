#pragma once

#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

namespace vmfork {

using Clock = std::chrono::steady_clock;
using Task = std::function<void()>;

Clock::duration timeOn(clockid_t clock);

// Set from another thread to end a long operation.
using Cancelled = std::atomic<bool>;

// The CPUs that this process may use.
unsigned cpuCount();
void nameThread(const char* name);

// From Linux 6.12, a thread with short turns gets them sooner. Its share stays the same.
enum class Slice { Ordinary, Short };
void setSlice(pid_t thread, Slice slice);

// Cuts a thread's work into bursts, since a vCPU or a fault thread may be waiting for its CPU.
class Bursts {
 public:
  void breakIfDue();

 private:
  static constexpr auto kLength = std::chrono::microseconds(400);

  Clock::time_point end_ = Clock::now() + kLength;
};

// Runs tasks on threads that start when they are needed. All but one end again when they are not. Tasks must
// not throw.
class TaskPool {
 public:
  TaskPool(const char* name, size_t maxThreads) : name_(name), maxThreads_(maxThreads) {}
  ~TaskPool() { stop(); }

  void post(Task task);
  // Waits for running tasks and drops the rest, as it does all later ones.
  void stop();

 private:
  void work();
  Task next();

  const char* name_;
  const size_t maxThreads_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Task> tasks_;
  std::vector<std::thread> threads_;
  std::thread retired_;  // the last to have ended, which the next one joins
  size_t idle_ = 0;
  bool stopped_ = false;
};

// Runs short tasks after a delay, on one thread that sleeps when none is due. Tasks must not throw.
class Timers {
 public:
  Timers() : thread_([this] { work(); }) {}
  ~Timers() { stop(); }

  void after(Clock::duration delay, Task task);
  void stop();

 private:
  void work();

  std::mutex mutex_;
  std::condition_variable wake_;
  std::multimap<Clock::time_point, Task> tasks_;
  bool stopped_ = false;
  std::thread thread_;
};

}  // namespace vmfork
