#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "agent/waits.hpp"

namespace vmfork::agent {

// A cgroup for each command, which holds all that the command starts. A host process has none.
class ControlGroups {
 public:
  explicit ControlGroups(bool isInit);

  // Gives the new group's directory, or nothing in a host process.
  std::string add(uint64_t command) const;
  void removeEmpty() const;
  // Returns whether there was any process.
  bool signalAll(int number) const;

  // Frozen processes stay so in a fork's children, and cannot draw from the generator that those share.
  void freeze();
  void thaw();
  bool isFrozen() const { return isFrozen_; }

  // A guest that is restored without a client reseeds and thaws by itself.
  void watch(Waits& waits, bool hasClient);
  void advance();

 private:
  std::string root_;
  bool isFrozen_ = false;
  std::optional<Clock::time_point> thawAt_;
};

// Signals every process in a group. Returns whether there was any.
bool signalGroup(const std::string& group, int number);

}  // namespace vmfork::agent
