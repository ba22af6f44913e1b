#include "os/process.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/syscall.h>

#include <filesystem>
#include <system_error>

#include "os/error.hpp"

namespace vmfork {
namespace {

// Closing either end of a pipe signals the owner of the other. Unlike PDEATHSIG this
// outlives the spawning thread and the jailer's setuid.
void killWhenOtherEndCloses(const Descriptor& end, pid_t pid) {
  check(::fcntl(end.get(), F_SETOWN, pid), "fcntl");
  check(::fcntl(end.get(), F_SETSIG, SIGKILL), "fcntl");
  check(::fcntl(end.get(), F_SETFL, O_ASYNC), "fcntl");
}

}  // namespace

Process::Process(pid_t pid)
    : pid_(pid), pidfd_(check(static_cast<int>(::syscall(SYS_pidfd_open, pid, 0)), "pidfd_open")) {
  if (pid == ::getpid()) return;
  int ends[2];
  check(::pipe2(ends, O_CLOEXEC), "pipe");
  lifelineReader_.reset(ends[0]);
  lifelineWriter_.reset(ends[1]);
  killWhenOtherEndCloses(lifelineReader_, pid);
  killWhenOtherEndCloses(lifelineWriter_, pid);
}

bool Process::hasExited() const {
  return pollExit(0);
}

void Process::waitForExit() const {
  pollExit(-1);
}

bool Process::pollExit(int timeoutMs) const {
  pollfd exit{.fd = exitFd(), .events = POLLIN, .revents = 0};
  return retryInterrupted([&] { return ::poll(&exit, 1, timeoutMs); }) != 0;
}

void Process::kill(int signal) const {
  if (!isSelf()) ::syscall(SYS_pidfd_send_signal, exitFd(), signal, nullptr, 0);
}

std::vector<pid_t> Process::threads() const {
  std::vector<pid_t> threads;
  std::error_code error;
  std::filesystem::directory_iterator entry("/proc/" + std::to_string(pid_) + "/task", error);
  for (; !error && entry != std::filesystem::directory_iterator(); entry.increment(error)) {
    threads.push_back(std::stoi(entry->path().filename().string()));
  }
  // Checked afterwards: a pid that is still alive now cannot have been reused during the listing.
  return hasExited() ? std::vector<pid_t>() : threads;
}

bool Process::allowsReading() const {
  // Permission is checked before the address, so EFAULT means yes.
  char byte = 0;
  const iovec local{&byte, 1};
  const iovec remote{nullptr, 1};
  return ::process_vm_readv(pid_, &local, 1, &remote, 1, 0) >= 0 || errno == EFAULT;
}

void Process::readMemory(std::span<const iovec> local, std::span<const iovec> remote) const {
  ssize_t wanted = 0;
  for (const iovec& range : local) wanted += static_cast<ssize_t>(range.iov_len);
  const ssize_t count = ::process_vm_readv(pid_, local.data(), local.size(), remote.data(), remote.size(), 0);
  if (count < 0 && errno != ESRCH && errno != EFAULT) throw systemError("process_vm_readv", "a guest");
  // Checked afterwards: a pid that is still alive now cannot have been reused during the read.
  if (count != wanted || hasExited()) throw lostError();
}

Error Process::lostError() const {
  return {"PARENT_LOST",
          "Process " + std::to_string(pid_) +
              " lost its memory before its capture was drained. Await `drained` before a parent "
              "may end, or fork with strategy 'copy'."};
}

void Process::setNotifier(Descriptor notifier, int errorNumber) {
  if (notifier) notifier_ = std::make_shared<Notifier>(std::move(notifier));
  whyNoNotifier_ = notifier_ ? ""
                             : "This host gives no seccomp notifier (" +
                                   std::generic_category().message(errorNumber) +
                                   "), which takes Linux 5.19 and no other notifier around this process.";
}

std::shared_ptr<Process> ProcessTable::get(pid_t pid) {
  const std::lock_guard lock(mutex_);
  if (processes_.size() >= sweepAt_) {
    std::erase_if(processes_, [](const auto& entry) { return entry.second.expired(); });
    sweepAt_ = 2 * processes_.size() + 16;
  }
  std::weak_ptr<Process>& slot = processes_[pid];
  auto process = slot.lock();
  if (!process || process->hasExited()) slot = process = std::make_shared<Process>(pid);
  return process;
}

void ProcessTable::killAll() {
  const std::lock_guard lock(mutex_);
  for (const auto& [pid, slot] : processes_) {
    if (const auto process = slot.lock()) process->kill();
  }
}

}  // namespace vmfork
