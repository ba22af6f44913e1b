#include "agent/launch.hpp"

#include <fcntl.h>
#include <grp.h>
#include <linux/sched.h>
#include <sys/syscall.h>
#include <termios.h>

#include <array>
#include <csignal>
#include <cstdlib>

#include "agent/system.hpp"

namespace vmfork::agent {
namespace {

using StandardFiles = std::array<Descriptor, 3>;

enum class Step { Terminal, User, Directory, Program };

struct Failure {
  Step step;
  int errorNumber;
};

Descriptor duplicate(const Descriptor& original) {
  return Descriptor(check(fcntl(original.get(), F_DUPFD_CLOEXEC, 3), "dup"));
}

// Opening /dev/stdout or the terminal by name checks the owner.
Descriptor givenTo(const Account& account, Descriptor end) {
  if (account.uid != geteuid()) check(fchown(end.get(), account.uid, -1), "setuid", account.name.c_str());
  return end;
}

StandardFiles openPipes(const Launch& plan, Launched& ours) {
  Pipe input;
  Pipe output;
  Pipe errors;
  if (plan.wantsInput) ours.input = nonBlocking(std::move(input.writer));
  ours.output = nonBlocking(std::move(output.reader));
  ours.errors = nonBlocking(std::move(errors.reader));
  // Some tools search their input instead of the directory when it is a pipe, even an empty one.
  return {plan.wantsInput ? givenTo(plan.account, std::move(input.reader)) : openFile("/dev/null", O_RDONLY),
          givenTo(plan.account, std::move(output.writer)), givenTo(plan.account, std::move(errors.writer))};
}

StandardFiles openTerminal(const Account& account, const winsize& size, Launched& ours) {
  ours.output = openFile("/dev/ptmx", O_RDWR | O_NONBLOCK);
  ours.input = duplicate(ours.output);
  const int master = ours.output.get();
  check(unlockpt(master), "unlockpt");
  check(ioctl(master, TIOCSWINSZ, &size), "ioctl", "a terminal");
  const int peer = check(ioctl(master, TIOCGPTPEER, O_RDWR | O_NOCTTY | O_CLOEXEC), "open", "a terminal");
  const Descriptor terminal = givenTo(account, Descriptor(peer));
  termios modes{};
  check(tcgetattr(peer, &modes), "tcgetattr");
  modes.c_iflag |= IUTF8;
  check(tcsetattr(peer, TCSANOW, &modes), "tcsetattr");
  return {duplicate(terminal), duplicate(terminal), duplicate(terminal)};
}

bool become(const Account& account) {
  if (geteuid() != 0 && account.uid == geteuid()) return true;
  return setgroups(account.groups.size(), account.groups.data()) == 0 && setgid(account.gid) == 0 &&
         setuid(account.uid) == 0;
}

std::vector<char*> pointersTo(std::vector<std::string>& texts) {
  std::vector<char*> pointers(texts.size() + 1);
  for (size_t index = 0; index < texts.size(); ++index) pointers[index] = texts[index].data();
  return pointers;
}

bool existsOnPath(const std::string& program) {
  const char* path = getenv("PATH");
  if (path == nullptr || program.find('/') != std::string::npos) return true;
  for (std::string_view rest = path;;) {
    const size_t end = rest.find(':');
    std::string file(rest.substr(0, end));
    if (!file.empty()) file.push_back('/');
    if (access(file.append(program).c_str(), F_OK) == 0) return true;
    if (end == std::string_view::npos) return false;
    rest.remove_prefix(end + 1);
  }
}

// Runs in the new process, and returns only the step that failed.
Step execute(const Launch& plan, const StandardFiles& files, char** argv, char** environment) {
  for (int number = 1; number < NSIG; ++number) std::signal(number, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  setsid();
  for (int fd = 0; fd < 3; ++fd) dup2(files[fd].get(), fd);
  if (plan.terminal && ioctl(STDIN_FILENO, TIOCSCTTY, 0) < 0) return Step::Terminal;
  if (!become(plan.account)) return Step::User;
  if (chdir(plan.cwd.c_str()) < 0) return Step::Directory;
  // execvp searches the PATH of this very variable.
  environ = environment;
  execvp(argv[0], argv);
  // It also says this of a missing program, if the user may not search a directory on the PATH.
  if (errno == EACCES) errno = existsOnPath(argv[0]) ? EACCES : ENOENT;
  return Step::Program;
}

// Moving a process into a group later would wait milliseconds for the kernel.
pid_t forkInto(const std::string& group) {
  if (group.empty()) return check(fork(), "fork");
  const Descriptor directory = openFile(group, O_RDONLY | O_DIRECTORY);
  clone_args arguments{};
  arguments.flags = CLONE_INTO_CGROUP;
  arguments.exit_signal = SIGCHLD;
  arguments.cgroup = directory.get();
  return static_cast<pid_t>(check(syscall(SYS_clone3, &arguments, sizeof arguments), "fork"));
}

Error describe(const Failure& failure, const Launch& plan) {
  switch (failure.step) {
    case Step::Terminal:
      return systemError("ioctl", "a terminal", failure.errorNumber);
    case Step::User:
      return systemError("setuid", plan.account.name, failure.errorNumber);
    case Step::Directory:
      return systemError("chdir", plan.cwd, failure.errorNumber);
    default:
      return systemError("exec", plan.argv.front(), failure.errorNumber);
  }
}

}  // namespace

Launched launch(const Launch& plan) {
  std::vector<std::string> arguments = plan.argv;
  std::vector<std::string> variables;
  variables.reserve(plan.environment.size());
  for (const auto& [name, value] : plan.environment) variables.emplace_back(name).append("=").append(value);
  std::vector<char*> argv = pointersTo(arguments);
  std::vector<char*> environment = pointersTo(variables);

  Launched ours;
  const StandardFiles theirs =
      plan.terminal ? openTerminal(plan.account, *plan.terminal, ours) : openPipes(plan, ours);
  Pipe report;
  ours.pid = forkInto(plan.group);
  Failure failure{};
  if (ours.pid == 0) {
    failure.step = execute(plan, theirs, argv.data(), environment.data());
    failure.errorNumber = errno;
    [[maybe_unused]] const ssize_t written = write(report.writer.get(), &failure, sizeof failure);
    _exit(127);
  }
  report.writer.reset();
  if (read(report.reader.get(), &failure, sizeof failure) > 0) throw describe(failure, plan);
  return ours;
}

}  // namespace vmfork::agent
