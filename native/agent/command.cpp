#include "agent/command.hpp"

#include <sys/wait.h>

#include <csignal>

#include "agent/control-groups.hpp"
#include "agent/usage.hpp"

namespace vmfork::agent {
namespace {

// Long enough for a `tee` to pass on its last lines. A daemon holds the pipes for ever.
constexpr Milliseconds kLinger{1000};
constexpr Clock::time_point kNever = Clock::time_point::max();

// A shell passes its child's end on as an exit code.
bool wasKilled(int status) {
  return WIFSIGNALED(status) ? WTERMSIG(status) == SIGKILL : WEXITSTATUS(status) == 128 + SIGKILL;
}

}  // namespace

Command::Command(uint64_t id, const Launch& plan, Milliseconds timeout, Fields description)
    : id_(id),
      description_(std::move(description)),
      group_(plan.group),
      isTerminal_(plan.terminal.has_value()),
      isService_(plan.isService),
      oomKills_(countOomKills()),
      process_(launch(plan)),
      outputs_{Output(std::move(process_.output)), Output(std::move(process_.errors))},
      deadline_(timeout.count() == 0 ? kNever : Clock::now() + timeout) {}

Fields Command::describe() const {
  Fields fields = description_;
  fields.number("pid", pid()).flag("pty", isTerminal_);
  if (isFinished()) describeEnd(fields);
  return fields;
}

void Command::describeEnd(Fields& fields) const {
  const int status = status_.value_or(0);
  const int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  fields.number("exitCode", signal != 0 ? 128 + signal : WEXITSTATUS(status));
  fields.number("signal", signal)
      .flag("timedOut", timedOut_)
      .number("oomKills", oomKills_)
      .flag("outOfMemory", outOfMemory_);
}

void Command::attach(uint64_t reader) {
  readers_[reader] = {outputs_[0].start(), outputs_[1].start()};
}

void Command::acknowledge(uint64_t reader, size_t stream, uint64_t offset) {
  uint64_t& acknowledged = readers_.at(reader).at(stream);
  acknowledged = std::max(acknowledged, offset);
  releaseAcknowledged();
}

void Command::detach(uint64_t reader) {
  readers_.erase(reader);
  releaseAcknowledged();
  unreadSince_ = Clock::now();
  collected_ = isFinished() && heldBytes() == 0;
}

void Command::detachAll() {
  readers_.clear();
  unreadSince_ = Clock::now();
}

void Command::releaseAcknowledged() {
  if (readers_.empty()) return;
  for (const size_t stream : {0, 1}) {
    uint64_t slowest = UINT64_MAX;
    for (const auto& [reader, offsets] : readers_) slowest = std::min(slowest, offsets[stream]);
    outputs_[stream].release(slowest);
  }
}

std::optional<Clock::time_point> Command::idleSince() const {
  if (!finishedAt_ || !readers_.empty()) return std::nullopt;
  return std::max(*finishedAt_, unreadSince_);
}

void Command::signal(int number) {
  if (isFinished()) return;
  if (group_.empty() || !signalGroup(group_, number)) kill(-pid(), number);
  killed_ |= number == SIGKILL;
}

void Command::onExit(int status) {
  if (status_) return;
  status_ = status;
  oomKills_ = countOomKills() - oomKills_;
  outOfMemory_ = oomKills_ > 0 && !killed_ && wasKilled(status);
  deadline_ = Clock::now() + kLinger;
  closeInput();
}

bool Command::isNeglected(Milliseconds grace) const {
  return readers_.empty() && (isService_ || Clock::now() >= unreadSince_ + grace);
}

void Command::watch(Waits& waits, Milliseconds grace) const {
  if (isFinished()) return;
  waits.until(deadline_);
  for (const Output& output : outputs_) {
    if (!output.isFull() || isNeglected(grace)) {
      waits.add(output.source(), POLLIN);
    } else if (readers_.empty()) {
      waits.until(unreadSince_ + grace);
    }
  }
}

void Command::advance(const Waits& waits, Milliseconds grace, std::vector<Descriptor>& leftovers) {
  if (isFinished()) return;
  for (Output& output : outputs_) {
    if (waits.isReady(output.source()) && output.fill() && isNeglected(grace)) output.dropExcess();
  }
  const bool isDue = Clock::now() >= deadline_;
  if (status_) {
    if (isDue || (outputs_[0].source() < 0 && outputs_[1].source() < 0)) finish(leftovers);
  } else if (isDue) {
    timedOut_ = true;
    deadline_ = kNever;
    attempt([this] { signal(SIGKILL); });
  }
}

void Command::finish(std::vector<Descriptor>& leftovers) {
  for (Output& output : outputs_) {
    // Closing a pipe would kill a daemon with SIGPIPE. A terminal is meant to hang up.
    if (Descriptor source = output.finish(); source && !isTerminal_) leftovers.push_back(std::move(source));
  }
  finishedAt_ = Clock::now();
}

}  // namespace vmfork::agent
