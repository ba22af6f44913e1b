#pragma once

#include <sys/types.h>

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

// Asks for short turns, which recent kernels grant ahead of busy vCPUs. A thread's share stays the same.
void makePrompt(pid_t thread);
void makeOrdinary(pid_t thread);
// Names the calling thread, and makes it prompt.
void becomePromptThread(const char* name);

// Runs tasks on threads that start when they are first needed. Tasks must not throw.
class TaskPool {
 public:
  TaskPool(const char* name, size_t maxThreads) : name_(name), maxThreads_(maxThreads) {}
  ~TaskPool() { stop(); }

  void post(Task task);
  // Waits for running tasks and drops the rest, as it does all later ones.
  void stop();

 private:
  void work();

  const char* name_;
  const size_t maxThreads_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Task> tasks_;
  std::vector<std::thread> threads_;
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
