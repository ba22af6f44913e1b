#include "os/poller.hpp"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "os/error.hpp"
#include "os/threads.hpp"

namespace vmfork {
namespace {

constexpr Poller::WatchId kStop = 0;

Poller::Handler once(std::function<void()> task) {
  return [task = std::move(task)] {
    task();
    return false;
  };
}

}  // namespace

Poller::Poller(size_t threads)
    : epoll_(check(::epoll_create1(EPOLL_CLOEXEC), "epoll_create")),
      stopEvent_(check(::eventfd(0, EFD_CLOEXEC), "eventfd")) {
  epoll_event event{.events = EPOLLIN, .data = {.u64 = kStop}};
  check(::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, stopEvent_.get(), &event), "epoll_ctl");
  try {
    while (threads_.size() < threads) threads_.emplace_back([this] { work(); });
  } catch (...) {
    stop();
    throw;
  }
}

Poller::WatchId Poller::watch(int fd, Handler handler) {
  return add(fd, EPOLLIN, std::move(handler), false);
}

void Poller::watchOnce(int fd, std::function<void()> task) {
  add(fd, EPOLLIN, once(std::move(task)), true);
}

void Poller::watchForClose(int fd, std::function<void()> task) {
  add(fd, EPOLLRDHUP, once(std::move(task)), true);
}

Poller::WatchId Poller::add(int fd, uint32_t events, Handler handler, bool isOnce) {
  auto watch = std::make_shared<Watch>();
  watch->events = events;
  watch->isOnce = isOnce;
  watch->fd = fd;
  watch->handler = std::move(handler);
  const std::lock_guard lock(mutex_);
  const WatchId id = ++lastId_;
  int result = arm(EPOLL_CTL_ADD, *watch, id);
  if (result < 0 && errno == EEXIST) {
    // epoll takes a descriptor once, and a process's exit has two watchers.
    watch->ownCopy.reset(check(::fcntl(fd, F_DUPFD_CLOEXEC, 0), "dup"));
    watch->fd = watch->ownCopy.get();
    result = arm(EPOLL_CTL_ADD, *watch, id);
  }
  check(result, "epoll_ctl");
  watches_.emplace(id, std::move(watch));
  return id;
}

void Poller::forget(WatchId id) {
  std::shared_ptr<Watch> watch;
  const std::lock_guard lock(mutex_);
  auto node = watches_.extract(id);
  if (!node) return;
  watch = std::move(node.mapped());
  ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, watch->fd, nullptr);
}

void Poller::stop() {
  ::eventfd_write(stopEvent_.get(), 1);
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
  decltype(watches_) dropped;
  const std::lock_guard lock(mutex_);
  dropped.swap(watches_);
}

void Poller::work() {
  nameThread("vmfork-fault");
  setSlice(0, Slice::Short);
  for (;;) {
    epoll_event event{};
    if (::epoll_wait(epoll_.get(), &event, 1, -1) != 1) continue;
    const WatchId id = event.data.u64;
    if (id == kStop) return;
    const auto watch = find(id);
    if (!watch) continue;
    if (watch->isOnce) forget(id);
    std::unique_lock turn(watch->turn);
    const bool again = watch->handler();
    turn.unlock();
    if (again) {
      arm(EPOLL_CTL_MOD, *watch, id);
    } else if (!watch->isOnce) {
      forget(id);
    }
  }
}

std::shared_ptr<Poller::Watch> Poller::find(WatchId id) {
  const std::lock_guard lock(mutex_);
  const auto found = watches_.find(id);
  return found == watches_.end() ? nullptr : found->second;
}

int Poller::arm(int operation, const Watch& watch, WatchId id) const {
  epoll_event event{.events = watch.events | EPOLLONESHOT, .data = {.u64 = id}};
  return ::epoll_ctl(epoll_.get(), operation, watch.fd, &event);
}

}  // namespace vmfork
