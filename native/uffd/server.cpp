#include "uffd/server.hpp"

#include <sys/socket.h>

#include <csignal>

#include "uffd/handshake.hpp"

namespace vmfork {

struct Server::Arrival {
  Arrival(Descriptor connection, uint32_t imagePages) : handshake(std::move(connection), imagePages) {}

  Handshake handshake;
  std::atomic<bool> late = false;
};

std::shared_ptr<Server> Server::start(Engine& engine, ImagePtr image, const std::string& path,
                                      Options options, Listener listener) {
  std::shared_ptr<Server> server(
      new Server(engine, std::move(image), path, std::move(options), std::move(listener)));
  server->image_->standBack(Engine::kLoadTime);
  server->watch_ = engine.poller.watch(server->socket_.fd(), [server] {
    server->acceptAll();
    return true;
  });
  return server;
}

Server::Server(Engine& engine, ImagePtr image, const std::string& path, Options options, Listener listener)
    : engine_(engine),
      image_(std::move(image)),
      options_(std::move(options)),
      listener_(std::move(listener)),
      socket_(path, options_.owner) {}

void Server::close() {
  // In this order: a socket that is shut down is always ready, and a fault thread would spin on it.
  engine_.poller.forget(watch_);
  socket_.shutDown();
  // A Firecracker that has connected already would wait for ever.
  acceptAll();
}

void Server::acceptAll() {
  try {
    while (Descriptor connection = socket_.accept()) greet(std::move(connection));
  } catch (...) {
    listener_(nullptr, currentError());
    // Out of descriptors, the connection stays queued and would wake us again at once.
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

void Server::greet(Descriptor connection) {
  const auto arrival = std::make_shared<Arrival>(std::move(connection), image_->pages());
  if (!advance(*arrival)) return;
  engine_.poller.watch(arrival->handshake.fd(),
                       [self = shared_from_this(), arrival] { return self->advance(*arrival); });
  engine_.timers.after(options_.handshakeTimeout, [weak = std::weak_ptr(arrival)] {
    const auto overdue = weak.lock();
    if (!overdue) return;
    overdue->late = true;
    ::shutdown(overdue->handshake.fd(), SHUT_RDWR);
  });
}

// Returns whether to wait for more.
bool Server::advance(Arrival& arrival) {
  Handshake& handshake = arrival.handshake;
  try {
    if (arrival.late) {
      throw Error("HANDSHAKE_FAILED", "Process " + std::to_string(handshake.peer()) +
                                          " connected but did not finish the userfaultfd handshake in time. "
                                          "Only Firecracker should connect to this socket.");
    }
    std::optional<Layout> layout = handshake.receive();
    if (!layout) return true;
    listener_(Guest::start(engine_, engine_.processes.get(handshake.peer()), handshake.takeUserfault(),
                           std::move(*layout), image_, options_.guest),
              {});
  } catch (...) {
    listener_(nullptr, currentError());
    // It keeps its own copy of the descriptor, so it would hang at its first fault.
    if (handshake.hasUserfault() && handshake.peer() > 0 && handshake.peer() != ::getpid()) {
      ::kill(handshake.peer(), SIGKILL);
    }
  }
  return false;
}

}  // namespace vmfork
