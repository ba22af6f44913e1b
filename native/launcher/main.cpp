// Prepares a process and then becomes the real program. These settings belong to a whole
// address space, so they cannot be made in a vfork child without changing Node too.
//
//   vmfork-launch [--chdir DIR] [--files N] [--env NAME=VALUE] [--netns FILE] [--cgroup PROCS_FILE]...
//                 [--oom-score N] [--bind PATH (--at PATH | --read-only-at PATH)]... -- PROGRAM [ARGUMENT]...
#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <utility>

#include "launcher/filter.hpp"
#include "launcher/report.hpp"
#include "os/descriptor.hpp"

namespace {

using vmfork::Descriptor;
using vmfork::launcher::kGateFd;

constexpr int kSetMemoryMerge = 67;  // PR_SET_MEMORY_MERGE, from Linux 6.4

int fail(const char* subject) {
  vmfork::launcher::Report report{.error = errno};
  std::snprintf(report.subject, sizeof report.subject, "%s", subject);
  return ::write(kGateFd, &report, sizeof report) < 0 ? 126 : 127;
}

// Firecracker sizes its descriptor table to the soft limit as it starts.
bool limitFiles(const char* count) {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return false;
  limit.rlim_cur = std::min<rlim_t>(limit.rlim_max, std::strtoul(count, nullptr, 10));
  return ::setrlimit(RLIMIT_NOFILE, &limit) == 0;
}

// The mounts are private to the process, so none outlives it.
class Mounts {
 public:
  bool choose(const char* source) {
    if (std::exchange(source_, source) != nullptr) return true;
    return ::unshare(CLONE_NEWNS) == 0 && ::mount(nullptr, "/", nullptr, MS_REC | MS_SLAVE, nullptr) == 0;
  }

  bool bindAt(const char* target, bool readOnly) const {
    if (source_ == nullptr || ::mount(source_, target, nullptr, MS_BIND, nullptr) != 0) return false;
    return !readOnly ||
           ::mount(nullptr, target, nullptr, MS_REMOUNT | MS_BIND | MS_RDONLY | MS_NOSUID, nullptr) == 0;
  }

 private:
  const char* source_ = nullptr;
};

bool writeTo(const char* path, std::string_view text) {
  const Descriptor file(::open(path, O_WRONLY));
  return file && ::write(file.get(), text.data(), text.size()) == std::ssize(text);
}

// A host that allows no notifier still runs VMs, so that failure is only told.
bool sendNotifier() {
  const Descriptor notifier(vmfork::launcher::installFilter());
  vmfork::launcher::NotifierReport error = notifier ? 0 : errno;
  iovec piece{&error, sizeof error};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  const msghdr message{nullptr, 0, &piece, 1, control.data(), notifier ? control.size() : 0, 0};
  if (cmsghdr* rights = CMSG_FIRSTHDR(&message)) {
    const int fd = notifier.get();
    rights->cmsg_len = CMSG_LEN(sizeof fd);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
  }
  return ::sendmsg(kGateFd, &message, vmfork::launcher::kUnfilteredSend) >= 0;
}

bool apply(std::string_view option, char* value, Mounts& mounts) {
  if (option == "--bind") return mounts.choose(value);
  if (option == "--at" || option == "--read-only-at") return mounts.bindAt(value, option != "--at");
  if (option == "--chdir") return ::chdir(value) == 0;
  if (option == "--files") return limitFiles(value);
  if (option == "--env") return ::putenv(value) == 0;
  if (option == "--netns") {
    const Descriptor file(::open(value, O_RDONLY));
    return file && ::setns(file.get(), CLONE_NEWNET) == 0;
  }
  if (option == "--cgroup") return writeTo(value, "0");
  if (option == "--oom-score") return writeTo("/proc/self/oom_score_adj", value);
  errno = EINVAL;
  return false;
}

}  // namespace

int main(int argc, char** argv) {
  char go = 0;
  if (::read(kGateFd, &go, 1) != 1 || ::fcntl(kGateFd, F_SETFD, FD_CLOEXEC) != 0) return 126;

  // Some kernels lose a page's write protection when they split a huge page or merge equal ones.
  ::prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
  ::prctl(kSetMemoryMerge, 0, 0, 0, 0);

  Mounts mounts;
  int next = 1;
  for (; next + 1 < argc && std::string_view(argv[next]) != "--"; next += 2) {
    if (!apply(argv[next], argv[next + 1], mounts)) return fail(argv[next + 1]);
  }
  if (next + 1 >= argc) return 126;
  if (!sendNotifier()) return fail("the seccomp notifier");
  ::execv(argv[next + 1], argv + next + 1);
  return fail(argv[next + 1]);
}
