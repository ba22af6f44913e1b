#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include "os/descriptor.hpp"

namespace vmfork {

// A few threads that wait on many descriptors. A descriptor is handled by one thread at a time
// and then goes to the back of the queue, so a busy one cannot starve the others.
class Poller {
 public:
  // Returns whether to go on watching. It must not throw, and must keep its descriptor open.
  using Handler = std::function<bool()>;
  using WatchId = uint64_t;

  explicit Poller(size_t threads);
  ~Poller() { stop(); }

  WatchId watch(int fd, Handler handler);
  // The descriptor is forgotten before the call, so watching it again in answer needs no second one.
  void watchOnce(int fd, std::function<void()> task);
  // The same, for a socket that has closed at either end.
  void watchForClose(int fd, std::function<void()> task);
  // A call in progress may still finish; the handler is destroyed after it.
  void forget(WatchId id);
  void stop();

 private:
  struct Watch {
    Descriptor ownCopy;
    int fd = -1;
    Handler handler;
    uint32_t events = 0;
    bool isOnce = false;
    // Orders one call before the next. epoll does too, but not in a way that ThreadSanitizer sees.
    std::mutex turn;
  };

  WatchId add(int fd, uint32_t events, Handler handler, bool isOnce);
  void work();
  std::shared_ptr<Watch> find(WatchId id);
  int arm(int operation, const Watch& watch, WatchId id) const;

  Descriptor epoll_;
  Descriptor stopEvent_;
  std::mutex mutex_;
  std::unordered_map<WatchId, std::shared_ptr<Watch>> watches_;
  WatchId lastId_ = 0;
  std::vector<std::thread> threads_;
};

}  // namespace vmfork
