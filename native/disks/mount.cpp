#include "disks/mount.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>

#include "os/error.hpp"
#include "os/file.hpp"
#include "os/messages.hpp"
#include "os/mounts.hpp"

namespace vmfork::disks {
namespace {

Mount mountDirectly(bool allowsOthers) {
  Mount mount;
  mount.device.reset(check(::open("/dev/fuse", O_RDWR | O_CLOEXEC), "open", "/dev/fuse"));
  MountOptions options{{"fd", std::to_string(mount.device.get())},
                       {"rootmode", "40000"},
                       {"user_id", std::to_string(::getuid())},
                       {"group_id", std::to_string(::getgid())}};
  if (allowsOthers) options.emplace_back("allow_other", "");
  mount.root = newDetachedMount("fuse", options);
  return mount;
}

// A child process that reports through a socket. It sees the end of that when this goes, and is waited for.
class Helper {
 public:
  explicit Helper(const std::function<void(int socket)>& work) {
    int ends[2];
    check(::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends), "socketpair");
    socket_.reset(ends[0]);
    const Descriptor theirs(ends[1]);
    pid_ = check(::fork(), "fork");
    if (pid_ != 0) return;
    socket_.reset();
    try {
      work(theirs.get());
    } catch (...) {
      sendMessage(theirs.get(), currentError().what());
    }
    ::_exit(0);
  }
  Helper(const Helper&) = delete;
  Helper& operator=(const Helper&) = delete;
  ~Helper() {
    socket_.reset();
    retryInterrupted([this] { return ::waitpid(pid_, nullptr, 0); });
  }

  std::vector<Descriptor> receive(size_t count) const {
    Message message = receiveMessage(socket_.get()).value_or(Message{});
    if (message.files.size() == count) return std::move(message.files);
    throw Error("SYSTEM_ERROR", message.text.empty() ? "it failed." : message.text);
  }

 private:
  Descriptor socket_;
  pid_t pid_ = 0;
};

void writeSetting(const std::string& path, const std::string& text) {
  const File file = File::openForWriting(path);
  check(::write(file.fd(), text.data(), text.size()), "write", path.c_str());
}

// The device must be opened inside the namespace. The mount outlives it.
Mount mountInUserNamespace() {
  const Helper helper([](int socket) {
    const auto mapOf = [](unsigned id) { return std::to_string(id) + ' ' + std::to_string(id) + " 1"; };
    const std::string users = mapOf(::geteuid());
    const std::string groups = mapOf(::getegid());
    check(::unshare(CLONE_NEWUSER | CLONE_NEWNS), "unshare");
    writeSetting("/proc/self/setgroups", "deny");
    writeSetting("/proc/self/uid_map", users);
    writeSetting("/proc/self/gid_map", groups);
    const Mount mount = mountDirectly(false);
    sendMessage(socket, "mounted", std::array{mount.device.get(), mount.root.get()});
  });
  std::vector<Descriptor> files = helper.receive(2);
  return {std::move(files[0]), std::move(files[1])};
}

Mount mountWithFusermount(const std::string& directory, const std::string& program) {
  if (program.empty()) throw Error("TOOL_MISSING", "it is not installed.");
  const auto run = [&](const char* option, int socket) {
    const std::string variable = "_FUSE_COMMFD=" + std::to_string(check(::dup(socket), "dup"));
    const std::array<const char*, 2> environment{variable.c_str(), nullptr};
    // Its complaints then arrive in place of the device.
    ::dup2(socket, STDERR_FILENO);
    check(::execle(program.c_str(), program.c_str(), option, "--", directory.c_str(), nullptr,
                   environment.data()),
          "exec", program.c_str());
  };
  // It stays, and unmounts if we die before we have.
  const Helper mounter([&](int socket) { run("-oauto_unmount", socket); });
  Mount mount{std::move(mounter.receive(1)[0]), {}};
  mount.root.reset(check(::open(directory.c_str(), O_PATH | O_CLOEXEC), "open", directory.c_str()));
  const Helper unmounter([&](int socket) { run("-uz", socket); });
  unmounter.receive(0);
  return mount;
}

}  // namespace

Mount mountDetached(const std::string& directory, const std::string& fusermount) {
  const std::array<std::pair<const char*, std::function<Mount()>>, 3> ways{{
      {"Directly", [] { return mountDirectly(true); }},
      {"In a user namespace", mountInUserNamespace},
      {"With fusermount3", [&] { return mountWithFusermount(directory, fusermount); }},
  }};
  std::string reasons;
  for (const auto& [name, mount] : ways) {
    try {
      return mount();
    } catch (const Error& error) {
      // A shortage passes, and must not be taken for a host without FUSE.
      if (const int number = error.errorNumber();
          number == EMFILE || number == ENFILE || number == ENOMEM || number == EAGAIN)
        throw;
      const std::string_view reason = error.what();
      reasons += std::string(" ") + name + ": " + std::string(reason.substr(0, reason.find('\n')));
    }
  }
  throw Error("FUSE_UNAVAILABLE", "Disks cannot be served, since FUSE does not mount." + reasons);
}

void attachPrivately(const Mount& mount, const std::string& directory) {
  enterOwnMountNamespace();
  attachMount(mount.root, directory);
}

}  // namespace vmfork::disks
