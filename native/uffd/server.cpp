#include "uffd/server.hpp"

#include <sys/socket.h>
#include <sys/syscall.h>

#include <csignal>

#include "uffd/graft.hpp"
#include "uffd/handshake.hpp"

namespace vmfork {
namespace {

constexpr auto kAcceptDelay = std::chrono::milliseconds(5);

}  // namespace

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
  server->options_.sharer ? server->awaitSharer() : server->watch();
  return server;
}

Server::Server(Engine& engine, ImagePtr image, const std::string& path, Options options, Listener listener)
    : engine_(engine),
      image_(std::move(image)),
      options_(std::move(options)),
      listener_(std::move(listener)),
      socket_(path, options_.owner) {}

void Server::close() {
  {
    // Before the socket is shut down: it is then always ready, and a fault thread would spin on it.
    const std::lock_guard lock(mutex_);
    isClosed_ = true;
    engine_.poller.forget(watch_);
  }
  socket_.shutDown();
  // A Firecracker that has connected already would wait for ever.
  acceptAll();
}

// Firecracker does not wait for an answer to its handshake, so it is caught in the call that sends it.
void Server::awaitSharer() {
  Process& process = *options_.sharer;
  if (!process.notifier()) return serveUnshared(process.whyNoNotifier());
  process.notifier()->setHandler([weak = weak_from_this()](const Notifier::Call& call) {
    const auto self = weak.lock();
    if (!self || call.number != SYS_sendmsg) return false;
    self->engine_.requests.post([self, call] { self->graft(call); });
    return true;
  });
}

void Server::graft(const Notifier::Call& call) {
  const std::shared_ptr<Process> process = options_.sharer;
  process->notifier()->setHandler({});
  std::optional<Graft> graft;
  try {
    try {
      if (call.thread != process->pid()) throw Error("UNSUPPORTED", Process::kNotOurChild);
      graft.emplace(engine_, process, *image_, options_.siblings);
    } catch (const Error& error) {
      serveUnshared(error.what());
      return process->notifier()->proceed(call);
    }
    graft->sendHandshake(call);
    Handshake handshake(socket_.accept(), image_->pages());
    std::optional<Layout> layout = handshake.receive();
    if (!layout || handshake.peer() != process->pid()) {
      throw Error("HANDSHAKE_FAILED", "Firecracker did not send its userfaultfd handshake in one piece.");
    }
    GuestReader::Shared shared = graft->mapOver(*layout);
    const auto guest = Guest::start(engine_, process, handshake.takeUserfault(), std::move(*layout), image_,
                                    options_.guest, std::move(shared));
    graft.reset();
    listener_(guest, {});
  } catch (...) {
    // If it was killed meanwhile, its load fails with the true cause.
    if (!graft || graft->isStopped()) listener_(nullptr, currentError());
    // Before the graft lets it go, since nothing would serve its memory.
    process->kill();
  }
}

void Server::serveUnshared(const std::string& why) {
  {
    const std::lock_guard lock(mutex_);
    if (isClosed_) return;
    options_.guest.whyNotShared = why;
  }
  watch();
}

void Server::watch() {
  const std::lock_guard lock(mutex_);
  if (isClosed_) return;
  watch_ = engine_.poller.watch(socket_.fd(), [self = shared_from_this()] {
    if (self->acceptAll()) return true;
    self->watchLater();
    return false;
  });
}

// Out of descriptors, the connection stays queued and would wake a fault thread again at once.
void Server::watchLater() {
  const std::lock_guard lock(mutex_);
  // Now, since watching a socket twice would take another descriptor.
  engine_.poller.forget(watch_);
  engine_.timers.after(kAcceptDelay, [self = shared_from_this()] {
    try {
      self->watch();
    } catch (...) {
      self->listener_(nullptr, currentError());
      self->watchLater();
    }
  });
}

bool Server::acceptAll() {
  try {
    while (Descriptor connection = socket_.accept()) greet(std::move(connection));
    return true;
  } catch (...) {
    listener_(nullptr, currentError());
    return false;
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
