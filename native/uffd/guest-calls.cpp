#include <sys/syscall.h>

#include "uffd/guest.hpp"

namespace vmfork {
namespace {

constexpr auto kEndingTimeout = std::chrono::seconds(30);
constexpr long kReleaseMemory = 448;  // process_mrelease, from Linux 5.15

}  // namespace

void Guest::watchCalls() {
  // The hold's thread must not be the one to end this object, which waits for it.
  const auto hurry = [weak = weak_from_this()] {
    const auto guest = weak.lock();
    if (!guest) return;
    const std::lock_guard lock(guest->mutex_);
    guest->captures_.hurry(guest->engine_.scheduler);
  };
  exitHold_ = std::make_shared<ExitHold>(process_, engine_.isStopping, [&engine = engine_, hurry] {
    try {
      engine.general.post(hurry);
    } catch (...) {
      engine.report("hurrying the drains of a VM that has ended", currentError());
    }
  });
  if (!process_->notifier()) return;
  process_->notifier()->setHandler([weak = weak_from_this()](const Notifier::Call& call) {
    const auto guest = weak.lock();
    return guest && guest->answer(call);
  });
}

// Whoever else reaps a process would take our stops for its exit. And without a notifier, a Firecracker whose
// guest reboots would unmap the memory before it came to the stop.
ExitHold::Token Guest::prepareHold() {
  if (!process_->notifier()) throw Error("UNSUPPORTED", process_->whyNoNotifier());
  return exitHold_->prepare();
}

bool Guest::answer(const Notifier::Call& call) {
  if (call.number == SYS_sendmsg) return false;
  const auto [start, bytes] = call.arguments;
  std::vector<PageRange> ranges;
  for (const Layout::Region& region : layout_.regions()) {
    const PageRange pages = region.pagesBetween(start, start + bytes + kPageBytes - 1);
    if (pages.count > 0) ranges.push_back(pages);
  }
  if (ranges.empty()) return false;
  if (call.number == SYS_munmap) {
    // Firecracker is about to exit, which frees the memory just as well.
    process_->notifier()->skip(call);
    return true;
  }
  // No freeze can come between this and the discard, since a pause waits for the thread that discards.
  if (const std::lock_guard lock(mutex_); !captures_.isDraining()) return false;
  engine_.requests.post([self = shared_from_this(), call, ranges] {
    for (const PageRange range : ranges) self->setAside(range);
    self->process_->notifier()->proceed(call);
  });
  return true;
}

// Like a write, a discard whose old bytes find no room waits for the guest's own drains.
void Guest::setAside(PageRange range) {
  for (BlockNumber block = range.firstBlock(); block < range.endBlock() && !engine_.isStopping;) {
    faultWaits_.wait(true);
    std::unique_lock lock(mutex_);
    if (const auto pages = captures_.preserve(block)) {
      counters_.preservedPages += *pages;
      ++block;
      continue;
    }
    captures_.hurry(engine_.scheduler);
    lock.unlock();
    std::this_thread::sleep_for(kRoomDelay);
  }
}

// ptrace(2) does not promise the stop after SIGKILL, nor the kernel that a reap makes faults fail.
bool Guest::tryEnding() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<GuestReader> reader = reader_;
  lock.unlock();
  const ExitHold::Token hold = exitHold_->keep(prepareHold());
  process_->kill();
  for (const auto deadline = Clock::now() + kEndingTimeout; !exitHold_->hasEnded();) {
    if (process_->hasExited() || !reader) return false;
    if (Clock::now() > deadline) throw Error("TIMEOUT", "Firecracker did not end in the trial of a fork.");
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  if (!process_->allowsReading() || !reader || !reader->isIntact()) return false;
  if (sharedPages() && ::syscall(kReleaseMemory, process_->exitFd(), 0) == 0 && reader->isIntact()) {
    throw Error("SHARING_UNAVAILABLE",
                "This kernel does not show when it reaps the memory of a dying process.");
  }
  return true;
}

}  // namespace vmfork
