#pragma once

#include <string>

#include "agent/accounts.hpp"
#include "agent/usage.hpp"
#include "agent/wire.hpp"
#include "os/descriptor.hpp"

namespace vmfork::agent {

// The system that the agent looks after, and the defaults for what runs in it.
class OperatingSystem {
 public:
  // With an empty `root` the agent is init. Otherwise it is a host process: it keeps the files of /etc under
  // `root`, and leaves the kernel's clock, name, entropy and network alone.
  explicit OperatingSystem(std::string root);

  Accounts accounts() const { return Accounts(root_); }
  // The request's user, or else the image's.
  Account accountFor(const Request& request) const;
  Variables environmentFor(const Account& account) const;
  // Makes a path absolute and plain. It starts from the image's WORKDIR, and ~ is the account's home.
  std::string resolve(const std::string& path, const Account& account) const;
  std::string hookPath() const { return root_ + "/etc/vmfork/after-fork"; }

  void setHostname(const std::string& name);
  // Gives a forked guest what must differ from its relatives.
  void renew(const Request& request);
  Reply setTime(const Request& request) const;
  Reply configureNetwork(const Request& request) const;
  Reply flush() const;
  Reply metrics() const;
  // The directory with the views of the root that changes.hpp describes.
  Descriptor openViews() const;
  bool isInit() const { return root_.empty(); }

 private:
  void readImageConfig();

  std::string root_;
  Variables variables_;
  std::string workdir_ = "/";
  std::string user_;
  std::string hostname_;
  // What its ancestors had used.
  Usage usageBefore_;
};

}  // namespace vmfork::agent
