#pragma once

#include <list>
#include <memory>
#include <string>

#include "testing/simulator/event-loop.hpp"

namespace vmfork::simulator {

// The guest listens on no port. For tests, VMFORK_SIMULATOR_VSOCK can name a Unix socket that stands in for
// it.
class Vsock {
 public:
  explicit Vsock(EventLoop& loop) : loop_(loop) {}

  void bind(const std::string& path);
  void start();
  // As after a snapshot: the guest's ends close, and the host's fall silent.
  void reset();

 private:
  struct Connection;

  void connect(Descriptor host);

  EventLoop& loop_;
  Descriptor listener_;
  std::list<std::weak_ptr<Connection>> connections_;
};

}  // namespace vmfork::simulator
