#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <csignal>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "os/error.hpp"
#include "os/notifier.hpp"

namespace vmfork {

// A process that the kernel kills when this object goes, or when we die in any way.
// Our own process can be wrapped too; it is never killed.
class Process {
 public:
  static constexpr const char* kNotOurChild =
      "Firecracker is no child of this process, as under a wrapper that does not exec it.";

  explicit Process(pid_t pid);

  pid_t pid() const { return pid_; }
  bool isSelf() const { return !lifelineReader_; }
  // Becomes readable when the process has exited.
  int exitFd() const { return pidfd_.get(); }
  bool hasExited() const;
  void waitForExit() const;
  void kill(int signal = SIGKILL) const;
  // None once it has exited.
  std::vector<pid_t> threads() const;

  bool allowsReading() const;
  // Copies each remote range to the local one at the same index. Throws PARENT_LOST once it has gone.
  void readMemory(std::span<const iovec> local, std::span<const iovec> remote) const;
  Error lostError() const;

  // Only a child of ours has one. It is set before anybody else knows the process.
  const std::shared_ptr<Notifier>& notifier() const { return notifier_; }
  const std::string& whyNoNotifier() const { return whyNoNotifier_; }
  void setNotifier(Descriptor notifier, int errorNumber);

 private:
  bool pollExit(int timeoutMs) const;

  pid_t pid_;
  Descriptor pidfd_;
  Descriptor lifelineReader_;
  Descriptor lifelineWriter_;
  std::shared_ptr<Notifier> notifier_;
  std::string whyNoNotifier_ = kNotOurChild;
};

// Gives everyone who needs a process the same object, so each costs its descriptors once.
class ProcessTable {
 public:
  std::shared_ptr<Process> get(pid_t pid);
  void killAll();

 private:
  std::mutex mutex_;
  std::unordered_map<pid_t, std::weak_ptr<Process>> processes_;
  size_t sweepAt_ = 0;
};

}  // namespace vmfork
