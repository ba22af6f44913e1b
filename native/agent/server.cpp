#include "agent/server.hpp"

#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <csignal>

// It needs the definitions of sys/socket.h.
#include <linux/vm_sockets.h>

namespace vmfork::agent {
namespace {

constexpr unsigned kVsockPort = 1024;
constexpr size_t kMaxConnections = 32;
constexpr size_t kMaxUnsentBytes = size_t{4} << 20;
constexpr int kSocketFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;

template <typename Address>
Descriptor listenOn(int family, const Address& address, const char* name) {
  Descriptor listener(check(socket(family, SOCK_STREAM | kSocketFlags, 0), "socket", name));
  check(bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), "bind", name);
  check(listen(listener.get(), kMaxConnections), "listen", name);
  return listener;
}

Descriptor catchSignals() {
  std::signal(SIGPIPE, SIG_IGN);
  sigset_t caught;
  sigemptyset(&caught);
  sigaddset(&caught, SIGCHLD);
  if (getpid() != 1) {
    for (const int number : {SIGTERM, SIGINT, SIGHUP}) sigaddset(&caught, number);
  }
  sigprocmask(SIG_BLOCK, &caught, nullptr);
  return Descriptor(check(signalfd(-1, &caught, SFD_CLOEXEC | SFD_NONBLOCK), "signalfd"));
}

}  // namespace

Descriptor listenOnVsock() {
  sockaddr_vm address{};
  address.svm_family = AF_VSOCK;
  address.svm_cid = VMADDR_CID_ANY;
  address.svm_port = kVsockPort;
  return listenOn(AF_VSOCK, address, "vsock");
}

Descriptor listenOnPath(const std::string& path) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  if (path.size() >= sizeof address.sun_path) throw systemError("bind", path, ENAMETOOLONG);
  path.copy(address.sun_path, path.size());
  // Whoever can connect can run commands.
  umask(077);
  Descriptor listener = listenOn(AF_UNIX, address, path.c_str());
  umask(022);
  return listener;
}

Server::Server(OperatingSystem& os, Descriptor listener)
    : listener_(std::move(listener)), signals_(catchSignals()), commands_(os), session_(os, commands_) {}

void Server::run() {
  while (true) {
    const Waits waits = waitForEvents();
    if (waits.isReady(signals_.get()) && !handleSignals()) return commands_.killAll();
    commands_.advance(waits);
    if (waits.isReady(listener_.get())) accept();
    for (Connection& connection : connections_) receive(connection);

    const auto client = std::ranges::find_if(connections_, &Connection::greeted);
    std::string undeliverable;
    session_.retryWaiting(client == connections_.end() ? undeliverable : client->unsent);
    for (Connection& connection : connections_) send(connection);
    connections_.remove_if([](const Connection& connection) { return !connection.socket; });
  }
}

Waits Server::waitForEvents() {
  Waits waits;
  waits.add(signals_.get(), POLLIN);
  waits.add(listener_.get(), POLLIN);
  for (const Connection& connection : connections_) {
    if (connection.unsent.size() < kMaxUnsentBytes) waits.add(connection.socket.get(), POLLIN);
    if (!connection.unsent.empty()) waits.add(connection.socket.get(), POLLOUT);
  }
  commands_.watch(waits, std::ranges::any_of(connections_, &Connection::greeted));
  session_.watch(waits);
  waits.wait();
  return waits;
}

bool Server::handleSignals() {
  signalfd_siginfo signal{};
  while (read(signals_.get(), &signal, sizeof signal) > 0) {
    if (signal.ssi_signo != SIGCHLD) return false;
  }
  commands_.reapChildren();
  return true;
}

void Server::accept() {
  sockaddr_vm peer{};
  socklen_t length = sizeof peer;
  Descriptor socket(accept4(listener_.get(), reinterpret_cast<sockaddr*>(&peer), &length, kSocketFlags));
  // On a kernel with vsock loopback, any user of the guest could otherwise become root.
  if (!socket || (peer.svm_family == AF_VSOCK && peer.svm_cid != VMADDR_CID_HOST)) return;
  if (connections_.size() >= kMaxConnections) {
    connections_.erase(std::ranges::find(connections_, false, &Connection::greeted));
  }
  connections_.push_back({std::move(socket)});
}

void Server::receive(Connection& connection) {
  if (!connection.socket || connection.unsent.size() >= kMaxUnsentBytes) return;
  try {
    const auto bytes = readSome(connection.socket.get(), kMaxBodyBytes, "a connection");
    if (!bytes) return;
    if (bytes->empty()) return connection.socket.reset();
    std::string_view rest = connection.received.append(*bytes);
    while (connection.socket) {
      std::optional<Request> request = takeFrame(rest);
      if (!request) break;
      if (connection.greeted) {
        session_.receive(std::move(*request), connection.unsent);
      } else {
        greet(connection, *request);
      }
    }
    connection.received.erase(0, connection.received.size() - rest.size());
  } catch (const std::exception&) {
    // A capture resets the socket, and after a malformed frame nothing more can be understood.
    connection.socket.reset();
  }
}

void Server::greet(Connection& connection, const Request& hello) {
  if (!session_.greet(hello, connection.unsent)) {
    send(connection);
    return connection.socket.reset();
  }
  // What an earlier connection still holds would run a second time, or in the wrong session.
  bool isEarlier = true;
  for (Connection& other : connections_) {
    isEarlier &= &other != &connection;
    if (isEarlier || other.greeted) other.socket.reset();
    other.greeted = &other == &connection;
  }
}

void Server::send(Connection& connection) {
  if (!connection.socket || connection.unsent.empty()) return;
  const ssize_t count = write(connection.socket.get(), connection.unsent.data(), connection.unsent.size());
  if (count >= 0) {
    connection.unsent.erase(0, count);
  } else if (errno != EAGAIN) {
    connection.socket.reset();
  }
}

}  // namespace vmfork::agent
