#include "disks/workers.hpp"

#include <fcntl.h>
#include <poll.h>

#include "disks/fuse.hpp"

namespace vmfork::disks {
namespace {

// Each may be waiting for the host's disk, on behalf of another VM.
constexpr unsigned kMaxThreads = 256;
constexpr auto kWatchPeriod = std::chrono::milliseconds(1);

}  // namespace

Workers::Workers(int device, const Control& control) : device_(device), control_(control) {
  check(::fcntl(device, F_SETFL, O_NONBLOCK), "fcntl");
  callWorker();
  std::thread([this] { watch(); }).detach();
}

// A failure here means that the mount is gone, and ends the process.
void Workers::work() {
  nameThread("vmfork-serve");
  FuseSession session(device_, control_);
  for (;;) {
    if (listening_++ > 0) {
      // Another thread listens, so this one stays only while requests queue up.
      const bool hasWork = session.receive();
      if (--listening_ > 0 && !hasWork) rest();
      if (!hasWork) continue;
    } else {
      while (!hasRequest(-1) || !session.receive()) continue;
      --listening_;
    }
    if (!wasActive_.exchange(true)) wasActive_.notify_one();
    session.answer();
  }
}

void Workers::rest() {
  std::unique_lock lock(mutex_);
  ++resting_;
  called_.wait(lock, [this] { return calls_ > 0; });
  --calls_;
}

void Workers::watch() {
  nameThread("vmfork-watch");
  for (;;) {
    std::this_thread::sleep_for(kWatchPeriod);
    const bool wasActive = wasActive_.exchange(false);
    if (listening_ > 0) {
      if (!wasActive) wasActive_.wait(false);
    } else if (hasRequest(0)) {
      callWorker();
    }
  }
}

void Workers::callWorker() {
  const std::lock_guard lock(mutex_);
  if (resting_ > 0) {
    --resting_;
    ++calls_;
    return called_.notify_one();
  }
  if (threads_ == kMaxThreads) return;
  try {
    std::thread([this] { work(); }).detach();
    ++threads_;
  } catch (const std::system_error&) {
    if (threads_ == 0) throw;
  }
}

bool Workers::hasRequest(int timeoutMs) const {
  pollfd device{device_, POLLIN, 0};
  return ::poll(&device, 1, timeoutMs) > 0;
}

}  // namespace vmfork::disks
