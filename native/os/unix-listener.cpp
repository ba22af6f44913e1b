#include "os/unix-listener.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "os/error.hpp"
#include "os/file.hpp"

namespace vmfork {
namespace {

Descriptor newSocket() {
  return Descriptor(check(::socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "socket"));
}

// A path that does not fit an address is reached through a descriptor of its directory.
void callWithAddress(decltype(::connect) call, const char* name, int socket, const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  std::string shortPath = path;
  Descriptor directory;
  if (shortPath.size() >= sizeof address.sun_path) {
    const std::string parent = directoryOf(path);
    directory.reset(check(::open(parent.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC), "open", parent.c_str()));
    shortPath = "/proc/self/fd/" + std::to_string(directory.get()) + "/" + path.substr(path.rfind('/') + 1);
  }
  if (shortPath.size() >= sizeof address.sun_path) throw systemError(name, path, ENAMETOOLONG);
  shortPath.copy(address.sun_path, shortPath.size());
  check(call(socket, reinterpret_cast<const sockaddr*>(&address), sizeof address), name, path.c_str());
}

}  // namespace

UnixListener::UnixListener(std::string path, Owner owner) : path_(std::move(path)), socket_(newSocket()) {
  // Linux gives the path the mode of the socket, so there is no moment at which others may connect.
  check(::fchmod(fd(), 0600), "fchmod");
  callWithAddress(::bind, "bind", fd(), path_);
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

pid_t peerOf(int connection) {
  ucred credentials{};
  socklen_t size = sizeof credentials;
  check(::getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &credentials, &size), "getsockopt");
  return credentials.pid;
}

Descriptor connectTo(const std::string& path) {
  Descriptor connection = newSocket();
  callWithAddress(::connect, "connect", connection.get(), path);
  return connection;
}

}  // namespace vmfork
