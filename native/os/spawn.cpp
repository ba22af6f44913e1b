#include "os/spawn.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstring>

#include "launcher/report.hpp"
#include "os/error.hpp"
#include "os/messages.hpp"

namespace vmfork {
namespace {

using ChildDescriptors = std::array<Descriptor, launcher::kGateFd + 1>;

void openPipe(Descriptor& reader, Descriptor& writer) {
  int ends[2];
  check(::pipe2(ends, O_CLOEXEC), "pipe");
  reader.reset(ends[0]);
  writer.reset(ends[1]);
}

// Unlike fork, posix_spawn copies no page tables, so its cost does not grow with our memory.
pid_t spawn(const std::vector<std::string>& command, const ChildDescriptors& descriptors) {
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (const std::string& word : command) argv.push_back(const_cast<char*>(word.c_str()));
  argv.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  for (int fd = 0; fd <= launcher::kGateFd; ++fd) {
    ::posix_spawn_file_actions_adddup2(&actions, descriptors[fd].get(), fd);
  }
  // Its own process group keeps a terminal's Ctrl-C for the embedder to handle.
  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);

  pid_t pid = 0;
  std::array<char*, 1> emptyEnvironment{};
  const int error = ::posix_spawn(&pid, argv[0], &actions, &attributes, argv.data(), emptyEnvironment.data());
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw systemError("spawn", command[0], error);
  return pid;
}

void openGate(Descriptor& gate, Process& process) {
  check(::send(gate.get(), "", 1, MSG_NOSIGNAL), "send", "the launcher's gate");
  Message message = receiveMessage(gate.get()).value_or(Message());
  if (launcher::NotifierReport error = 0; message.text.size() == sizeof error) {
    if (message.lacksFiles) throw systemError("receipt", "the seccomp notifier", EMFILE);
    std::memcpy(&error, message.text.data(), sizeof error);
    process.setNotifier(message.files.empty() ? Descriptor() : std::move(message.files.front()), error);
    message = receiveMessage(gate.get()).value_or(Message());
  }
  if (launcher::Report report; message.text.size() == sizeof report) {
    std::memcpy(&report, message.text.data(), sizeof report);
    throw systemError("launch", report.subject, report.error);
  }
  if (message.text.empty()) gate.reset();
}

}  // namespace

Child::Child(ProcessTable& processes, const std::vector<std::string>& command) {
  {
    ChildDescriptors theirs;
    openPipe(theirs[STDIN_FILENO], input);
    openPipe(output, theirs[STDOUT_FILENO]);
    openPipe(errors, theirs[STDERR_FILENO]);
    int ends[2];
    check(::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends), "socketpair");
    channel.reset(ends[0]);
    theirs[launcher::kGateFd].reset(ends[1]);
    pid_ = spawn(command, theirs);
  }
  try {
    process_ = processes.get(pid_);
    openGate(channel, *process_);
  } catch (...) {
    killAndReap();
    throw;
  }
}

Child::~Child() {
  killAndReap();
}

void Child::killAndReap() {
  if (pid_ == 0) return;
  ::kill(pid_, SIGKILL);
  reap();
}

ExitStatus Child::reap() {
  const pid_t pid = std::exchange(pid_, 0);
  // Before that, waitpid would give a stop of ours under ptrace.
  if (process_) process_->waitForExit();
  int status = 0;
  // This fails when the embedder ignores SIGCHLD, which discards every status.
  if (retryInterrupted([&] { return ::waitpid(pid, &status, 0); }) < 0) return {};
  if (WIFEXITED(status)) return {.code = WEXITSTATUS(status), .signal = {}};
  return {.code = {}, .signal = WTERMSIG(status)};
}

}  // namespace vmfork
