#include "agent/control-groups.hpp"

#include <sys/stat.h>
#include <sys/timex.h>

#include <csignal>

#include "agent/entropy.hpp"

namespace vmfork::agent {
namespace {

constexpr std::chrono::seconds kPatience{2};
// A process that takes longer waits in the kernel, and freezes before it leaves that.
constexpr std::chrono::milliseconds kMaxFreezing{20};

// File times come from a clock that ticks every few milliseconds, and setting it makes it tick now. So a
// file that is written before and after a capture has two times.
void tickFileClock() {
  timex step{};
  step.modes = ADJ_SETOFFSET;
  adjtimex(&step);
}

}  // namespace

ControlGroups::ControlGroups(bool isInit) : root_(isInit ? "/sys/fs/cgroup/commands" : "") {
  if (isInit) check(mkdir(root_.c_str(), 0755), "mkdir", root_.c_str());
}

std::string ControlGroups::add(uint64_t command) const {
  if (root_.empty()) return {};
  std::string group = joinPath(root_, std::to_string(command));
  makeDirectories(group);
  return group;
}

void ControlGroups::removeEmpty() const {
  if (root_.empty()) return;
  // The kernel refuses for a group that has processes.
  attempt([this] {
    for (const std::string& name : namesIn(root_)) {
      if (std::isdigit(name.front()) != 0) rmdir(joinPath(root_, name).c_str());
    }
  });
}

bool ControlGroups::signalAll(int number) const {
  return !root_.empty() && signalGroup(root_, number);
}

void ControlGroups::freeze() {
  if (!root_.empty()) {
    writeSetting(root_ + "/cgroup.freeze", "1");
    const auto deadline = Clock::now() + kMaxFreezing;
    // The kernel notifies of this file's changes only every 10 ms.
    while (numberIn(readText(root_ + "/cgroup.events").value_or(""), "frozen") == 0 &&
           Clock::now() < deadline) {
      usleep(20);
    }
  }
  isFrozen_ = true;
}

void ControlGroups::thaw() {
  thawAt_.reset();
  if (!std::exchange(isFrozen_, false) || root_.empty()) return;
  tickFileClock();
  writeSetting(root_ + "/cgroup.freeze", "0");
}

void ControlGroups::watch(Waits& waits, bool hasClient) {
  if (hasClient || !isFrozen_) return thawAt_.reset();
  thawAt_ = thawAt_.value_or(Clock::now() + kPatience);
  waits.until(*thawAt_);
}

void ControlGroups::advance() {
  if (!thawAt_ || Clock::now() < *thawAt_) return;
  if (!root_.empty()) attempt(reseedFromDevice);
  attempt([this] { thaw(); });
}

bool signalGroup(const std::string& group, int number) {
  if (numberIn(readText(group + "/cgroup.events").value_or(""), "populated") == 0) return false;
  // Unlike a list of processes, this misses none that is forked meanwhile. It came with Linux 5.14.
  if (const std::string killer = group + "/cgroup.kill";
      number == SIGKILL && access(killer.c_str(), F_OK) == 0) {
    writeSetting(killer, "1");
    return true;
  }
  for (const std::string& pid : split(readText(group + "/cgroup.procs").value_or(""), '\n')) {
    if (!pid.empty()) kill(std::stoi(pid), number);
  }
  for (const std::string& name : namesIn(group)) signalGroup(joinPath(group, name), number);
  return true;
}

}  // namespace vmfork::agent
