#pragma once

#include <sys/ptrace.h>
#include <sys/user.h>

#include <array>
#include <optional>

#include "os/process.hpp"

namespace vmfork {

// Why a traced thread has stopped.
struct TraceStop {
  int signal = 0;
  int event = 0;  // one of PTRACE_EVENT_*, or zero

  bool isSystemCall() const { return signal == (SIGTRAP | 0x80); }
  bool isSignal() const { return event == 0 && !isSystemCall(); }
};

// Starts to trace a process's main thread from the calling thread, without stopping it.
void seize(const Process& process, long options);
// The stop that it is in, or with `waits` its next. Nothing if it runs or has died. Its exit status stays.
std::optional<TraceStop> peekStop(const Process& process, bool waits);

// Has a process's main thread make system calls for us, and then go on as it was. One thread uses it.
class Tracee {
 public:
  // The thread must be inside a system call that a signal does not interrupt.
  explicit Tracee(const Process& process);
  Tracee(const Tracee&) = delete;
  Tracee& operator=(const Tracee&) = delete;
  ~Tracee();

  // Waits until that call has returned, and gives its result.
  long awaitReturn();
  // False before that, and once it has been killed.
  bool isStopped() const;
  // A failure comes as a negative errno.
  long call(long number, const std::array<uint64_t, 6>& arguments);

 private:
  TraceStop nextStop();
  void runToSystemCall();
  user_regs_struct registers() const;

  const Process& process_;
  std::optional<user_regs_struct> home_;
  std::vector<int> postponedSignals_;
};

}  // namespace vmfork
