#include "testing/simulator/sockets.hpp"

#include <sys/socket.h>
#include <sys/un.h>

#include <cstring>

#include "os/error.hpp"
#include "testing/simulator/refusal.hpp"

namespace vmfork::simulator {
namespace {

Descriptor openSocket(const std::string& path, int flags, int (*attach)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  if (path.size() >= sizeof address.sun_path) throw Refusal("path must be shorter than SUN_LEN");
  path.copy(address.sun_path, path.size());
  Descriptor socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | flags, 0));
  if (!socket || attach(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    throw Refusal(osError());
  }
  return socket;
}

}  // namespace

Descriptor listenAt(const std::string& path) {
  Descriptor socket = openSocket(path, SOCK_NONBLOCK, ::bind);
  check(::listen(socket.get(), SOMAXCONN), "listen");
  return socket;
}

Descriptor acceptFrom(const Descriptor& listener) {
  return Descriptor(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
}

Descriptor connectTo(const std::string& path) {
  return openSocket(path, 0, ::connect);
}

bool sendText(const Descriptor& socket, std::string_view text, int attachedFd) {
  // As in Firecracker, only a handshake uses sendmsg.
  if (attachedFd < 0) {
    return retryInterrupted([&] { return ::send(socket.get(), text.data(), text.size(), MSG_NOSIGNAL); }) ==
           std::ssize(text);
  }
  iovec piece{const_cast<char*>(text.data()), text.size()};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof attachedFd)]{};
  msghdr message{};
  message.msg_iov = &piece;
  message.msg_iovlen = 1;
  message.msg_control = control;
  message.msg_controllen = sizeof control;
  auto* header = reinterpret_cast<cmsghdr*>(control);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  header->cmsg_len = CMSG_LEN(sizeof attachedFd);
  std::memcpy(CMSG_DATA(header), &attachedFd, sizeof attachedFd);
  const ssize_t sent = retryInterrupted([&] { return ::sendmsg(socket.get(), &message, MSG_NOSIGNAL); });
  return sent == static_cast<ssize_t>(text.size());
}

}  // namespace vmfork::simulator
