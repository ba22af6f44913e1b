#pragma once

#include <array>
#include <map>
#include <optional>
#include <vector>

#include "agent/launch.hpp"
#include "agent/output.hpp"
#include "agent/waits.hpp"

namespace vmfork::agent {

using Milliseconds = std::chrono::milliseconds;
// For stdout and stderr.
using Offsets = std::array<uint64_t, 2>;

// A program that the host started, with its output and status. It outlives connections and sessions.
class Command {
 public:
  // A `timeout` of zero is none. `description` is what the host's list shows.
  Command(uint64_t id, const Launch& plan, Milliseconds timeout, Fields description);

  uint64_t id() const { return id_; }
  pid_t pid() const { return process_.pid; }
  int input() const { return process_.input.get(); }
  bool isTerminal() const { return isTerminal_; }
  bool isFinished() const { return finishedAt_.has_value(); }
  bool isRunning() const { return !status_ && !killed_; }
  Output& output(size_t stream) { return outputs_.at(stream); }
  size_t heldBytes() const { return outputs_[0].size() + outputs_[1].size(); }
  Fields describe() const;
  // Adds the exit status of a finished command.
  void describeEnd(Fields& fields) const;

  // Output is held until every reader has acknowledged it, and the command waits while it is full.
  void attach(uint64_t reader);
  bool hasReader(uint64_t reader) const { return readers_.contains(reader); }
  void acknowledge(uint64_t reader, size_t stream, uint64_t offset);
  void detach(uint64_t reader);
  void detachAll();
  // Since when it has been both finished and without readers.
  std::optional<Clock::time_point> idleSince() const;
  bool wasCollected() const { return collected_; }

  void closeInput() { process_.input.reset(); }
  // Reaches all that the command started.
  void signal(int number);
  void onExit(int status);

  // A command that has had no reader for `grace` loses its oldest output instead of waiting.
  void watch(Waits& waits, Milliseconds grace) const;
  // Pipes that outlive the command go to `leftovers`.
  void advance(const Waits& waits, Milliseconds grace, std::vector<Descriptor>& leftovers);

 private:
  bool isNeglected(Milliseconds grace) const;
  void releaseAcknowledged();
  void finish(std::vector<Descriptor>& leftovers);

  uint64_t id_;
  Fields description_;
  std::string group_;
  bool isTerminal_;
  bool isService_;
  // The guest's count at the start, and after the exit how much that rose.
  int64_t oomKills_;
  Launched process_;
  std::array<Output, 2> outputs_;
  std::map<uint64_t, Offsets> readers_;
  Clock::time_point unreadSince_ = Clock::now();
  // While it runs, for its timeout. After it exits, for its pipes to close.
  Clock::time_point deadline_;
  std::optional<int> status_;
  std::optional<Clock::time_point> finishedAt_;
  bool killed_ = false;
  bool timedOut_ = false;
  bool outOfMemory_ = false;
  bool collected_ = false;
};

}  // namespace vmfork::agent
