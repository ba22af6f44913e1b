#include "agent/trees.hpp"

#include <fcntl.h>
#include <sys/sendfile.h>

#include <array>
#include <climits>
#include <cstdio>

#include "agent/metadata.hpp"
#include "agent/system.hpp"

namespace vmfork::agent {
namespace {

void copyContents(const std::string& from, const std::string& to) {
  const Descriptor source = openFile(from, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
  const Descriptor target = openFile(to, O_WRONLY | O_CREAT | O_EXCL, 0600);
  while (check(sendfile(target.get(), source.get(), nullptr, INT_MAX), "write", to.c_str()) > 0) continue;
  copyMetadata(from, target, to);
}

void copyTree(const std::string& from, const std::string& to) {
  const struct stat status = statusOf(from);
  const char* target = to.c_str();
  if (S_ISDIR(status.st_mode)) {
    check(mkdir(target, 0700), "mkdir", target);
    for (const std::string& name : namesIn(from)) copyTree(joinPath(from, name), joinPath(to, name));
  } else if (S_ISLNK(status.st_mode)) {
    check(symlink(linkTarget(from).c_str(), target), "symlink", target);
  } else if (S_ISREG(status.st_mode)) {
    copyContents(from, to);
  } else {
    check(mknod(target, status.st_mode, status.st_rdev), "mknod", target);
  }
  // As with mv, a user who may not give files away keeps them.
  if (lchown(target, status.st_uid, status.st_gid) < 0 && errno != EPERM) throw systemError("chown", to);
  if (!S_ISLNK(status.st_mode)) check(chmod(target, status.st_mode & 07777), "chmod", target);
  const std::array<timespec, 2> times{status.st_atim, status.st_mtim};
  check(utimensat(AT_FDCWD, target, times.data(), AT_SYMLINK_NOFOLLOW), "utimensat", target);
}

}  // namespace

struct stat statusOf(const std::string& path) {
  struct stat status {};
  check(lstat(path.c_str(), &status), "stat", path.c_str());
  return status;
}

std::string linkTarget(const std::string& path) {
  std::string target(PATH_MAX, '\0');
  target.resize(check(readlink(path.c_str(), target.data(), target.size()), "readlink", path.c_str()));
  return target;
}

void removeTree(const std::string& path) {
  struct stat status {};
  if (lstat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode)) {
    for (const std::string& name : namesIn(path)) removeTree(joinPath(path, name));
  }
  if (std::remove(path.c_str()) < 0 && errno != ENOENT) throw systemError("remove", path);
}

void moveTree(const std::string& from, const std::string& to) {
  if (rename(from.c_str(), to.c_str()) == 0) return;
  if (errno != EXDEV) throw systemError("rename", from + " to " + to);
  if (to.starts_with(joinPath(from, ""))) throw systemError("rename", from + " to " + to, EINVAL);
  const std::string stamp = std::to_string(Clock::now().time_since_epoch().count());
  const std::string draft = to.substr(0, to.rfind('/')) + "/.vmfork-move-" + stamp;
  try {
    copyTree(from, draft);
    if (rename(draft.c_str(), to.c_str()) < 0) throw systemError("rename", from + " to " + to);
  } catch (const Error&) {
    removeTree(draft);
    throw;
  }
  removeTree(from);
}

}  // namespace vmfork::agent
