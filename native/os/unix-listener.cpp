#include "os/unix-listener.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "os/error.hpp"
#include "os/file.hpp"

namespace vmfork {

UnixListener::UnixListener(std::string path, Owner owner)
    : path_(std::move(path)),
      socket_(check(::socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "socket")) {
  // Linux gives the path the mode of the socket, so there is no moment at which others may connect.
  check(::fchmod(fd(), 0600), "fchmod");
  bind();
  try {
    if (owner.uid != Owner{}.uid || owner.gid != Owner{}.gid) {
      check(::lchown(path_.c_str(), owner.uid, owner.gid), "chown", path_.c_str());
    }
    check(::listen(fd(), SOMAXCONN), "listen", path_.c_str());
  } catch (...) {
    shutDown();
    throw;
  }
}

void UnixListener::bind() const {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  std::string shortPath = path_;
  Descriptor directory;
  if (shortPath.size() >= sizeof address.sun_path) {
    const std::string parent = directoryOf(path_);
    directory.reset(check(::open(parent.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC), "open", parent.c_str()));
    shortPath = "/proc/self/fd/" + std::to_string(directory.get()) + "/" + path_.substr(path_.rfind('/') + 1);
  }
  if (shortPath.size() >= sizeof address.sun_path) throw systemError("bind", path_, ENAMETOOLONG);
  shortPath.copy(address.sun_path, shortPath.size());
  check(::bind(fd(), reinterpret_cast<const sockaddr*>(&address), sizeof address), "bind", path_.c_str());
}

Descriptor UnixListener::accept() const {
  const int connection = ::accept4(fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (connection < 0 && (errno == EAGAIN || errno == EINVAL || errno == EINTR)) return {};
  return Descriptor(check(connection, "accept", path_.c_str()));
}

void UnixListener::shutDown() {
  if (!open_.exchange(false)) return;
  ::unlink(path_.c_str());
  ::shutdown(fd(), SHUT_RD);
}

}  // namespace vmfork
