#pragma once

#include <semaphore>

#include "os/poller.hpp"
#include "os/threads.hpp"

namespace vmfork {

// Runs short tasks one by one, each when a CPU has nothing else to do, or else at its deadline. Tasks must
// not throw.
class IdleQueue {
 public:
  // Both must stop before this is destroyed.
  IdleQueue(Poller& poller, Timers& timers) : poller_(poller), timers_(timers) {}
  ~IdleQueue();

  void post(Clock::time_point deadline, Task task);

 private:
  void start();
  void signalWhenIdle();
  void runFirst();
  void runOverdue();

  Poller& poller_;
  Timers& timers_;
  std::mutex mutex_;
  std::multimap<Clock::time_point, Task> tasks_;
  bool isAsking_ = false;
  std::counting_semaphore<> asked_{0};
  Cancelled isStopping_ = false;
  Descriptor idleEvent_;
  std::thread thread_;
};

}  // namespace vmfork
