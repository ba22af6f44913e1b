#include "os/tracee.hpp"

#include <sys/wait.h>

#include <system_error>

namespace vmfork {
namespace {

constexpr auto kByPidfd = static_cast<idtype_t>(3);  // P_PIDFD, which glibc names from 2.36
constexpr int kSyscallInstructionBytes = 2;

Error endedError(const Process& process) {
  return {"FIRECRACKER_EXITED", "Process " + std::to_string(process.pid()) + " ended while it was loading."};
}

}  // namespace

void seize(const Process& process, long options) {
  if (::ptrace(PTRACE_SEIZE, process.pid(), 0L, options) == 0) return;
  throw Error("UNSUPPORTED", "Firecracker cannot be traced (" + std::generic_category().message(errno) +
                                 "). A debugger has it, or a policy denies ptrace.");
}

std::optional<TraceStop> peekStop(const Process& process, bool waits) {
  siginfo_t info{};
  const int options = WSTOPPED | WEXITED | WNOWAIT | __WALL | (waits ? 0 : WNOHANG);
  const int result = retryInterrupted([&] { return ::waitid(kByPidfd, process.exitFd(), &info, options); });
  if (result != 0 || info.si_code != CLD_TRAPPED) return std::nullopt;
  return TraceStop{.signal = info.si_status & 0xFF, .event = info.si_status >> 8};
}

Tracee::Tracee(const Process& process) : process_(process) {
  seize(process, PTRACE_O_TRACESYSGOOD | PTRACE_O_EXITKILL);
  ::ptrace(PTRACE_INTERRUPT, process.pid(), 0L, 0L);
}

Tracee::~Tracee() {
  // One that cannot be put back, or let go, must not run on.
  if (!home_ || ::ptrace(PTRACE_SETREGS, process_.pid(), 0L, &*home_) != 0 ||
      ::ptrace(PTRACE_DETACH, process_.pid(), 0L, 0L) != 0) {
    process_.kill();
  }
  for (const int signal : postponedSignals_) process_.kill(signal);
}

long Tracee::awaitReturn() {
  nextStop();
  home_ = registers();
  return static_cast<long>(home_->rax);
}

bool Tracee::isStopped() const {
  user_regs_struct current{};
  return ::ptrace(PTRACE_GETREGS, process_.pid(), 0L, &current) == 0;
}

long Tracee::call(long number, const std::array<uint64_t, 6>& arguments) {
  user_regs_struct wanted = home_.value();  // NOLINT(*-unchecked-optional-access)
  // It runs the instruction that it has just come from again.
  wanted.rip -= kSyscallInstructionBytes;
  wanted.rax = number;
  std::tie(wanted.rdi, wanted.rsi, wanted.rdx, wanted.r10, wanted.r8, wanted.r9) = std::tuple_cat(arguments);
  if (::ptrace(PTRACE_SETREGS, process_.pid(), 0L, &wanted) != 0) throw endedError(process_);
  runToSystemCall();  // its entry
  runToSystemCall();  // its return
  return static_cast<long>(registers().rax);
}

// A handler's own system calls would pass for ours, so signals wait until the end.
TraceStop Tracee::nextStop() {
  const std::optional<TraceStop> stop = peekStop(process_, true);
  if (!stop) throw endedError(process_);
  if (stop->isSignal()) postponedSignals_.push_back(stop->signal);
  return *stop;
}

void Tracee::runToSystemCall() {
  do {
    if (::ptrace(PTRACE_SYSCALL, process_.pid(), 0L, 0L) != 0) throw endedError(process_);
  } while (!nextStop().isSystemCall());
}

user_regs_struct Tracee::registers() const {
  user_regs_struct current{};
  if (::ptrace(PTRACE_GETREGS, process_.pid(), 0L, &current) != 0) throw endedError(process_);
  return current;
}

}  // namespace vmfork
