#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <csignal>
#include <memory>
#include <mutex>
#include <span>
#include <unordered_map>
#include <vector>

#include "os/descriptor.hpp"

namespace vmfork {

// A process that the kernel kills when this object goes, or when we die in any way.
// Our own process can be wrapped too; it is never killed.
class Process {
 public:
  explicit Process(pid_t pid);

  pid_t pid() const { return pid_; }
  bool isSelf() const { return !lifelineReader_; }
  // Becomes readable when the process has exited.
  int exitFd() const { return pidfd_.get(); }
  bool hasExited() const;
  void kill(int signal = SIGKILL) const;
  // None once it has exited.
  std::vector<pid_t> threads() const;

  bool allowsReading() const;
  // Copies each remote range to the local one at the same index. Throws PARENT_LOST once it has gone.
  void readMemory(std::span<const iovec> local, std::span<const iovec> remote) const;

 private:
  pid_t pid_;
  Descriptor pidfd_;
  Descriptor lifelineReader_;
  Descriptor lifelineWriter_;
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
