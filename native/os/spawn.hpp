#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "os/process.hpp"

namespace vmfork {

struct ExitStatus {
  std::optional<int> code;
  std::optional<int> signal;
};

// A child of ours. One that is dropped before it was reaped is killed and reaped then.
class Child {
 public:
  // `command` starts with the launcher or the disk server, which wait until the child is tied to our life.
  Child(ProcessTable& processes, const std::vector<std::string>& command);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  const std::shared_ptr<Process>& process() const { return process_; }
  ExitStatus reap();

  // Our ends of the child's standard streams. They are pipes, since Firecracker ignores a socket on stdin.
  Descriptor input;
  Descriptor output;
  Descriptor errors;
  // The gate's socket, if the child answered on it instead of becoming another program.
  Descriptor channel;

 private:
  void killAndReap();

  pid_t pid_ = 0;
  std::shared_ptr<Process> process_;
};

}  // namespace vmfork
