#include "os/notifier.hpp"

#include <fcntl.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sys/ioctl.h>

#include "os/error.hpp"

namespace vmfork {

void Notifier::setHandler(Handler handler) {
  const std::lock_guard lock(mutex_);
  handler_.swap(handler);
}

bool Notifier::serve() {
  // Receiving cannot be told not to wait.
  pollfd state{.fd = fd(), .events = POLLIN, .revents = 0};
  ::poll(&state, 1, 0);
  if ((state.revents & POLLIN) == 0) return (state.revents & POLLHUP) == 0;
  seccomp_notif notice{};
  if (::ioctl(fd(), SECCOMP_IOCTL_NOTIF_RECV, &notice) != 0) return true;

  const Call call{
      notice.id, static_cast<pid_t>(notice.pid), notice.data.nr, {notice.data.args[0], notice.data.args[1]}};
  try {
    std::unique_lock lock(mutex_);
    const Handler handler = handler_;
    lock.unlock();
    if (handler && handler(call)) return true;
  } catch (...) {
    proceed(call);
    throw;
  }
  proceed(call);
  return true;
}

void Notifier::proceed(const Call& call) const {
  answer(call, SECCOMP_USER_NOTIF_FLAG_CONTINUE);
}

void Notifier::skip(const Call& call) const {
  answer(call, 0);
}

void Notifier::answer(const Call& call, uint32_t flags) const {
  seccomp_notif_resp response{.id = call.id, .val = 0, .error = 0, .flags = flags};
  retryInterrupted([&] { return ::ioctl(fd(), SECCOMP_IOCTL_NOTIF_SEND, &response); });
}

int Notifier::lend(const Call& call, int descriptor) const {
  seccomp_notif_addfd request{.id = call.id,
                              .flags = 0,
                              .srcfd = static_cast<uint32_t>(descriptor),
                              .newfd = 0,
                              .newfd_flags = O_CLOEXEC};
  return check(retryInterrupted([&] { return ::ioctl(fd(), SECCOMP_IOCTL_NOTIF_ADDFD, &request); }),
               "SECCOMP_IOCTL_NOTIF_ADDFD");
}

}  // namespace vmfork
