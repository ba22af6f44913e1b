#include "os/mounts.hpp"

#include <fcntl.h>
#include <linux/mount.h>
#include <sched.h>
#include <sys/syscall.h>

#include <future>

#include "os/error.hpp"

namespace vmfork {
namespace {

// Older C libraries have no functions for these.
template <typename... Arguments>
int call(long number, const char* name, const char* subject, Arguments... arguments) {
  return static_cast<int>(check(::syscall(number, arguments...), name, subject));
}

Descriptor mountNamespaceOf(pid_t pid) {
  const std::string path = "/proc/" + std::to_string(pid) + "/ns/mnt";
  return Descriptor(check(::open(path.c_str(), O_RDONLY | O_CLOEXEC), "open", path.c_str()));
}

}  // namespace

Descriptor newDetachedMount(const char* type, const MountOptions& options) {
  const Descriptor context(call(SYS_fsopen, "mount", type, type, FSOPEN_CLOEXEC));
  for (const auto& [key, value] : options) {
    call(SYS_fsconfig, "mount", type, context.get(), value.empty() ? FSCONFIG_SET_FLAG : FSCONFIG_SET_STRING,
         key, value.empty() ? nullptr : value.c_str(), 0);
  }
  call(SYS_fsconfig, "mount", type, context.get(), FSCONFIG_CMD_CREATE, nullptr, nullptr, 0);
  const unsigned attributes = MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV | MOUNT_ATTR_NOEXEC | MOUNT_ATTR_NOATIME;
  return Descriptor(call(SYS_fsmount, "mount", type, context.get(), FSMOUNT_CLOEXEC, attributes));
}

void attachMount(const Descriptor& mount, const std::string& path) {
  call(SYS_move_mount, "mount", path.c_str(), mount.get(), "", AT_FDCWD, path.c_str(),
       MOVE_MOUNT_F_EMPTY_PATH);
}

void enterOwnMountNamespace() {
  check(::unshare(CLONE_NEWNS), "unshare");
  call(SYS_mount, "mount", "/", nullptr, "/", nullptr, MS_REC | MS_SLAVE, nullptr);
}

void bindAcross(pid_t owner, const std::string& source, pid_t receiver, const std::string& target) {
  const Descriptor from = mountNamespaceOf(owner);
  const Descriptor to = mountNamespaceOf(receiver);
  // The namespace and the root of this thread change for good, so it is one that then ends.
  std::async(std::launch::async, [&] {
    check(::unshare(CLONE_FS), "unshare");
    check(::setns(from.get(), CLONE_NEWNS), "setns");
    const Descriptor mount(call(SYS_open_tree, "mount", source.c_str(), AT_FDCWD, source.c_str(),
                                OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC));
    check(::setns(to.get(), CLONE_NEWNS), "setns");
    attachMount(mount, target);
  }).get();
}

}  // namespace vmfork
