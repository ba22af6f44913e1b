#pragma once

#include "os/unix-listener.hpp"
#include "uffd/guest.hpp"

namespace vmfork {

// Serves an image to every Firecracker that connects to one socket.
class Server : public std::enable_shared_from_this<Server> {
 public:
  // Gets a guest, or why a load got none. It is called on any thread, and must neither wait nor throw.
  using Listener = std::function<void(std::shared_ptr<Guest>, const Outcome::Failure&)>;

  struct Options {
    UnixListener::Owner owner;
    Clock::duration handshakeTimeout{};
    GuestOptions guest;
    // Our child whose load is to get shared memory, and how many start with it. It serves only that one.
    std::shared_ptr<Process> sharer;
    uint32_t siblings = 1;
  };

  static std::shared_ptr<Server> start(Engine& engine, ImagePtr image, const std::string& path,
                                       Options options, Listener listener);
  ~Server() { engine_.dispose(std::move(image_)); }

  // Stops new loads. Handshakes under way finish, and guests are served on.
  void close();

 private:
  struct Arrival;

  Server(Engine& engine, ImagePtr image, const std::string& path, Options options, Listener listener);
  void awaitSharer();
  void graft(const Notifier::Call& call);
  void serveUnshared(const std::string& why);
  void watch();
  void watchLater();
  bool acceptAll();
  void greet(Descriptor connection);
  bool advance(Arrival& arrival);

  Engine& engine_;
  ImagePtr image_;
  Options options_;  // fixed once the socket is watched
  const Listener listener_;
  UnixListener socket_;
  std::mutex mutex_;
  Poller::WatchId watch_ = 0;
  bool isClosed_ = false;
};

}  // namespace vmfork
