#include "testing/simulator/vsock.hpp"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <thread>

#include "os/error.hpp"
#include "testing/simulator/refusal.hpp"
#include "testing/simulator/sockets.hpp"

namespace vmfork::simulator {

struct Vsock::Connection {
  Descriptor host;
  Descriptor guest;
  std::atomic<bool> isReset = false;

  void relay(const Descriptor& from, const Descriptor& to) const {
    std::array<char, 65536> bytes{};
    const auto next = [&] { return ::read(from.get(), bytes.data(), bytes.size()); };
    for (ssize_t count = 0; (count = retryInterrupted(next)) > 0;) {
      if (!isReset) sendText(to, {bytes.data(), static_cast<size_t>(count)});
    }
    if (!isReset) ::shutdown(to.get(), SHUT_RDWR);
  }
};

void Vsock::bind(const std::string& path) {
  listener_ = inContext("Error binding to the host-side Unix socket", [&] { return listenAt(path); });
}

void Vsock::start() {
  if (!listener_) return;
  loop_.watch(listener_.get(), EPOLLIN, [this] {
    const auto host = std::make_shared<Descriptor>(acceptFrom(listener_));
    if (!*host) return true;
    // Closing before the CONNECT line is read would reset the connection instead of ending it.
    loop_.watch(host->get(), EPOLLIN, [this, host] {
      std::array<char, 32> line{};
      if (::read(host->get(), line.data(), line.size()) > 0) connect(Descriptor(::dup(host->get())));
      return false;
    });
    return true;
  });
}

void Vsock::connect(Descriptor host) {
  const char* path = std::getenv("VMFORK_SIMULATOR_VSOCK");
  if (path == nullptr) return;
  const auto connection = std::make_shared<Connection>();
  try {
    connection->guest = connectTo(path);
  } catch (const Refusal&) {
    return;
  }
  connection->host = std::move(host);
  sendText(connection->guest, std::to_string(::getpid()) + "\n");
  sendText(connection->host, "OK 1073741824\n");
  std::thread([connection] { connection->relay(connection->host, connection->guest); }).detach();
  std::thread([connection] { connection->relay(connection->guest, connection->host); }).detach();
  connections_.remove_if([](const auto& earlier) { return earlier.expired(); });
  connections_.push_back(connection);
}

void Vsock::reset() {
  for (const auto& known : std::exchange(connections_, {})) {
    const auto connection = known.lock();
    if (!connection) continue;
    connection->isReset = true;
    ::shutdown(connection->guest.get(), SHUT_RDWR);
  }
}

}  // namespace vmfork::simulator
