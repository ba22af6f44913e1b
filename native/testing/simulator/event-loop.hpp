#pragma once

#include <cstdint>
#include <functional>
#include <unordered_map>

#include "os/descriptor.hpp"

namespace vmfork::simulator {

// The main thread's loop. One handler runs at a time, so a slow request holds up all others.
class EventLoop {
 public:
  // Returns whether to go on watching.
  using Handler = std::function<bool()>;

  EventLoop();

  // `events` are epoll's. The descriptor must outlive the watch, and the handler may own it.
  void watch(int fd, uint32_t events, Handler handler);
  [[noreturn]] void run();

 private:
  Descriptor epoll_;
  std::unordered_map<int, Handler> handlers_;
};

}  // namespace vmfork::simulator
