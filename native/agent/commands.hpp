#pragma once

#include <list>
#include <vector>

#include "agent/command.hpp"
#include "agent/control-groups.hpp"
#include "agent/operating-system.hpp"

namespace vmfork::agent {

// Every command that runs or is remembered, and the requests about them.
class Commands {
 public:
  explicit Commands(OperatingSystem& os) : os_(os), groups_(os.isInit()) {}

  // Drops the previous session's readers, and what they had been handed before the capture.
  void beginSession(const Request& hello);

  Answer start(const Request& request);
  Reply attach(const Request& request);
  Answer output(const Request& request);
  Reply detach(const Request& request);
  Answer input(Request& request);
  Reply signal(const Request& request);
  Reply signalAll(const Request& request) const;
  Reply freeze();
  Reply ping(const Request& request);
  Reply resize(const Request& request);
  // A line of JSON for each.
  std::string list(const Request& request) const;
  Answer afterFork(Request& request);

  void watch(Waits& waits, bool hasClient);
  void advance(const Waits& waits);
  void reapChildren();
  void killAll();

 private:
  template <typename Predicate>
  Command* newest(Predicate matches);
  Command* withId(uint64_t id);
  Command* withPid(const Request& request);
  Command& requirePid(const Request& request);
  Command* withReader(uint64_t reader);
  Command& add(Launch plan, const Request& request);
  void forgetOld(Waits& waits);

  OperatingSystem& os_;
  ControlGroups groups_;
  std::list<Command> commands_;
  std::vector<Descriptor> leftovers_;
  uint64_t lastId_ = 0;
  Milliseconds grace_{0};
  Milliseconds retention_{0};
};

}  // namespace vmfork::agent
