#pragma once

#include <sys/ioctl.h>

#include <optional>
#include <string>
#include <vector>

#include "agent/accounts.hpp"
#include "agent/wire.hpp"
#include "os/descriptor.hpp"

namespace vmfork::agent {

struct Launch {
  std::vector<std::string> argv;
  Variables environment;
  std::string cwd;
  Account account;
  // The directory of its cgroup, if any.
  std::string group;
  // A service never waits for a reader of its output.
  bool isService = false;
  bool wantsInput = false;
  std::optional<winsize> terminal;
};

// The agent's ends, all non-blocking. A terminal has no `errors`, and only some commands have an `input`.
struct Launched {
  pid_t pid = 0;
  Descriptor input;
  Descriptor output;
  Descriptor errors;
};

// Starts a program as the leader of a new session. Throws if it could not be executed.
Launched launch(const Launch& plan);

}  // namespace vmfork::agent
