#include "agent/commands.hpp"

#include <sys/wait.h>

#include <csignal>

namespace vmfork::agent {
namespace {

constexpr size_t kMaxIdleCommands = 256;
constexpr size_t kMaxIdleBytes = size_t{16} << 20;
constexpr size_t kHookOutputBytes = size_t{8} << 10;

Milliseconds durationOf(const Request& request, std::string_view name) {
  return Milliseconds(request.number(name, INT32_MAX));
}

winsize sizeOf(const Request& request) {
  winsize size{};
  size.ws_row = request.number("rows", UINT16_MAX);
  size.ws_col = request.number("cols", UINT16_MAX);
  return size;
}

// Not a login shell: /etc/profile would replace the image's PATH.
std::vector<std::string> argvOf(const Request& request) {
  std::vector<std::string> argv = request.texts("argv");
  if (!argv.empty()) return argv;
  const std::string shell = access("/bin/bash", X_OK) == 0 ? "/bin/bash" : "/bin/sh";
  if (!request.has("script") && request.has("rows")) return {shell, "-i"};
  const std::string script = request.text("script");
  const bool looksLikeOption = script.starts_with('-') || script.starts_with('+');
  return {shell, "-c", looksLikeOption ? " " + script : script};
}

Reply attachTo(Command& command, uint64_t reader) {
  command.attach(reader);
  Output& output = command.output(0);
  Output& errors = command.output(1);
  Reply reply;
  reply.fields.number("pid", command.pid()).number("command", static_cast<int64_t>(command.id()));
  reply.fields.number("stdout", static_cast<int64_t>(output.start()));
  reply.fields.number("stderr", static_cast<int64_t>(errors.start()));
  reply.fields.number("dropped", static_cast<int64_t>(output.takeDroppedCount() + errors.takeDroppedCount()));
  return reply;
}

}  // namespace

template <typename Predicate>
Command* Commands::newest(Predicate matches) {
  const auto found = std::find_if(commands_.rbegin(), commands_.rend(), matches);
  return found == commands_.rend() ? nullptr : &*found;
}

Command* Commands::withId(uint64_t id) {
  return newest([id](const Command& command) { return command.id() == id; });
}

Command* Commands::withPid(const Request& request) {
  const auto pid = static_cast<pid_t>(request.number("pid", INT32_MAX));
  return newest([pid](const Command& command) { return command.pid() == pid; });
}

Command& Commands::requirePid(const Request& request) {
  if (Command* command = withPid(request)) return *command;
  const std::string pid = std::to_string(request.number("pid"));
  throw Error("NOT_FOUND", "no command has the pid " + pid + ". commands.list() shows those that run.");
}

Command* Commands::withReader(uint64_t reader) {
  return newest([reader](const Command& command) { return command.hasReader(reader); });
}

void Commands::beginSession(const Request& hello) {
  grace_ = durationOf(hello, "graceMs");
  retention_ = durationOf(hello, "retentionMs");
  const std::vector<uint64_t> positions = hello.numbers("positions");
  for (Command& command : commands_) command.detachAll();
  for (size_t index = 0; index + 2 < positions.size(); index += 3) {
    Command* command = withId(positions[index]);
    if (!command) continue;
    for (const size_t stream : {0, 1}) command->output(stream).release(positions[index + 1 + stream]);
  }
}

Command& Commands::add(Launch plan, const Request& request) {
  plan.group = groups_.add(++lastId_);
  Fields variables;
  for (const auto& [name, value] : request.variables("envs")) variables.text(name, value);
  Fields description;
  description.texts("argv", plan.argv).object("envs", variables).text("cwd", plan.cwd);
  return commands_.emplace_back(lastId_, plan, durationOf(request, "timeoutMs"), std::move(description));
}

Answer Commands::start(const Request& request) {
  // The agent would wait for the frozen process to execute its program.
  if (groups_.isFrozen()) return std::nullopt;
  const uint64_t reader = request.number("reader");
  Launch plan;
  plan.argv = argvOf(request);
  plan.account = os_.accountFor(request);
  plan.cwd = os_.resolve(request.textOr("cwd", "."), plan.account);
  plan.environment = request.variables("envs");
  plan.environment.merge(os_.environmentFor(plan.account));
  plan.wantsInput = request.flag("stdin");
  plan.isService = request.flag("service");
  if (request.has("rows")) {
    plan.terminal = sizeOf(request);
    // Without a locale, a shell edits other text than ASCII by its bytes.
    plan.environment.emplace("LANG", "C.UTF-8");
  }
  return attachTo(add(std::move(plan), request), reader);
}

Reply Commands::attach(const Request& request) {
  return attachTo(requirePid(request), request.number("reader"));
}

Answer Commands::output(const Request& request) {
  const uint64_t reader = request.number("reader");
  Command* command = withReader(reader);
  if (!command) throw Error("CLOSED", "this reader was detached.");
  const size_t stream = request.number("stream", 1);
  const uint64_t from = request.number("from");
  command->acknowledge(reader, stream, request.number("ack", from));

  const Output& output = command->output(stream);
  Reply reply{.body = output.copy(from, kMaxBodyBytes)};
  if (command->isFinished() && from + reply.body.size() == output.end()) {
    command->describeEnd(reply.fields.flag("end", true));
  } else if (reply.body.empty()) {
    return std::nullopt;
  }
  return reply;
}

Reply Commands::detach(const Request& request) {
  const uint64_t reader = request.number("reader");
  if (Command* command = withReader(reader)) {
    command->acknowledge(reader, 0, request.number("stdout"));
    command->acknowledge(reader, 1, request.number("stderr"));
    if (request.flag("kill")) command->signal(SIGKILL);
    command->detach(reader);
  }
  return {};
}

Answer Commands::input(Request& request) {
  Command& command = requirePid(request);
  const std::string name = "the stdin of " + std::to_string(command.pid());
  if (request.flag("close")) {
    if (command.isTerminal()) throw Error("INVALID_STATE", "a terminal's input stays open. Send it Ctrl-D.");
    command.closeInput();
    return Reply{};
  }
  if (command.input() < 0) {
    throw Error("INVALID_STATE", name + " is closed. It needs a running command, started with stdin: true.");
  }
  return request.writeBodyTo(command.input(), name) ? Answer(Reply{}) : std::nullopt;
}

Reply Commands::signal(const Request& request) {
  Command* command = withPid(request);
  Reply reply;
  reply.fields.flag("found", command && command->isRunning());
  if (command) command->signal(static_cast<int>(request.number("signal", NSIG - 1)));
  return reply;
}

Reply Commands::signalAll(const Request& request) const {
  return {Fields().flag("found", groups_.signalAll(static_cast<int>(request.number("signal", NSIG - 1))))};
}

Reply Commands::freeze() {
  groups_.freeze();
  return {};
}

Reply Commands::ping(const Request& request) {
  if (request.flag("thaw")) groups_.thaw();
  return {};
}

Reply Commands::resize(const Request& request) {
  const Command& command = requirePid(request);
  if (!command.isTerminal() || command.input() < 0) {
    throw Error("INVALID_STATE", std::to_string(command.pid()) + " is not a running terminal.");
  }
  const winsize size = sizeOf(request);
  check(ioctl(command.input(), TIOCSWINSZ, &size), "ioctl", "a terminal");
  return {};
}

std::string Commands::list(const Request& request) const {
  std::string lines;
  for (const Command& command : commands_) {
    if (command.isRunning() || request.flag("finished")) lines.append(command.describe().json()).append("\n");
  }
  return lines;
}

Answer Commands::afterFork(Request& request) {
  uint64_t& hookId = request.progress;
  if (hookId == 0) {
    os_.renew(request);
    groups_.thaw();
    Launch plan;
    plan.argv = {os_.hookPath()};
    if (access(plan.argv.front().c_str(), F_OK) < 0) return Reply{};
    plan.account = os_.accounts().find("");
    plan.cwd = std::string("/");  // g++ 12 sees an overlap in assigning this literal
    plan.environment = os_.environmentFor(plan.account);
    hookId = add(std::move(plan), request).id();
  }
  Command* hook = withId(hookId);
  if (!hook) throw Error("NOT_FOUND", "the after-fork hook's status is gone.");
  Reply reply;
  for (const size_t stream : {0, 1}) {
    Output& output = hook->output(stream);
    if (output.size() > kHookOutputBytes) output.release(output.end() - kHookOutputBytes);
    reply.body += output.copy(output.start(), kHookOutputBytes);
  }
  if (!hook->isFinished()) return std::nullopt;
  hook->describeEnd(reply.fields);
  commands_.remove_if([&](const Command& command) { return command.id() == hookId; });
  return reply;
}

void Commands::forgetOld(Waits& waits) {
  size_t count = 0;
  size_t bytes = 0;
  // The bounds are spent first on what nobody has seen, and on the newest.
  for (const bool collected : {false, true}) {
    for (auto command = commands_.end(); command != commands_.begin();) {
      const auto since = (--command)->idleSince();
      if (!since || command->wasCollected() != collected) continue;
      const bool fits = count < kMaxIdleCommands && bytes + command->heldBytes() <= kMaxIdleBytes;
      if (fits && Clock::now() < *since + retention_) {
        ++count;
        bytes += command->heldBytes();
        waits.until(*since + retention_);
      } else {
        command = commands_.erase(command);
      }
    }
  }
}

void Commands::watch(Waits& waits, bool hasClient) {
  groups_.watch(waits, hasClient);
  forgetOld(waits);
  for (const Command& command : commands_) command.watch(waits, grace_);
  for (const Descriptor& pipe : leftovers_) waits.add(pipe.get(), POLLIN);
}

void Commands::advance(const Waits& waits) {
  groups_.advance();
  for (Descriptor& pipe : leftovers_) {
    if (waits.isReady(pipe.get())) readOrClose(pipe);
  }
  std::erase_if(leftovers_, [](const Descriptor& pipe) { return !pipe; });
  for (Command& command : commands_) command.advance(waits, grace_, leftovers_);
}

void Commands::reapChildren() {
  int status = 0;
  for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
    // Anything else is an orphan.
    Command* command = newest([pid](const Command& candidate) { return candidate.pid() == pid; });
    if (command) command->onExit(status);
  }
  groups_.removeEmpty();
}

void Commands::killAll() {
  for (Command& command : commands_) command.signal(SIGKILL);
}

}  // namespace vmfork::agent
