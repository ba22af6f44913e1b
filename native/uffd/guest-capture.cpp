#include "uffd/guest.hpp"

namespace vmfork {
namespace {

// So few are left for the pause: the guest would write to as many again before the pause begins.
constexpr int64_t kFewBlocks = 16;
// So many are protected within a millisecond when a fork is called. A guest that writes no more than
// that is spared the refaults of protection in the background.
constexpr int64_t kSmallWorkingSetBlocks = 256;
// Most guests with relatives end without a fork, so they are spared more: what takes a fork about 10 ms.
constexpr int64_t kSiblingWorkingSetBlocks = 4096;
constexpr int kMaxPasses = 3;
constexpr auto kDiscardTimeout = std::chrono::seconds(2);
// After a failure the blocks stay writable, and the next freeze does the work.
constexpr const char* kProtecting = "protecting memory in the background";

}  // namespace

void Guest::protectAhead() {
  stopWaitingForSiblings();
  int64_t previous = INT64_MAX;
  for (int pass = 0; pass < kMaxPasses; ++pass) {
    const int64_t writable = counters_.writableBlocks.get();
    if (writable <= kFewBlocks || writable > previous / 2) return;
    previous = writable;
    protectInSlices(std::nullopt);
  }
}

void Guest::protectInSlices(std::optional<GuestPages::Tick> dueBy) {
  Bursts bursts;
  for (BlockNumber next = 0; next != BlockSet::kNone && !closing_;) {
    bursts.breakIfDue();
    // A mutex is not fair, and this loop would win it every time.
    faultWaits_.wait(true);
    const std::lock_guard lock(mutex_);
    next = pages_.protectSlice(next, dueBy);
  }
}

// Called under the lock.
void Guest::scheduleProtection(GuestPages::Tick due) {
  const bool mayNeverFork = share_ != nullptr && counters_.captures.get() == 0;
  const int64_t spared = mayNeverFork ? kSiblingWorkingSetBlocks : kSmallWorkingSetBlocks;
  if (!protectsAhead_ || counters_.writableBlocks.get() <= spared) return;
  if (protectionDue_ && static_cast<int16_t>(due - *protectionDue_) >= 0) return;
  protectionDue_ = due;
  const int ticks = std::max<int>(1, static_cast<int16_t>(due - GuestPages::currentTick()));
  const auto protect = [weak = weak_from_this()] {
    if (const auto guest = weak.lock()) guest->protectCooledBlocks();
  };
  engine_.timers.after(ticks * GuestPages::kTickPeriod, [&engine = engine_, protect] {
    try {
      engine.protector.post(protect);
    } catch (...) {
      engine.report(kProtecting, currentError());
    }
  });
}

void Guest::protectCooledBlocks() {
  const GuestPages::Tick now = GuestPages::currentTick();
  {
    const std::lock_guard lock(mutex_);
    // A timer that an earlier one has replaced does nothing.
    if (!protectionDue_ || static_cast<int16_t>(now - *protectionDue_) < 0) return;
    protectionDue_.reset();
  }
  try {
    protectInSlices(now);
    const std::lock_guard lock(mutex_);
    if (const auto due = pages_.nextDue(); due && !closing_) scheduleProtection(*due);
  } catch (...) {
    engine_.report(kProtecting, currentError());
  }
}

void Guest::startListing() {
  protectInSlices(std::nullopt);
  const std::lock_guard lock(mutex_);
  pages_.startListing();
}

void Guest::markFree(std::span<const PageRange> ranges) {
  for (const PageRange range : ranges) {
    faultWaits_.wait(true);
    const std::lock_guard lock(mutex_);
    for (const Layout::Region& region : layout_.regions()) pages_.markFree(range.within(region.pages));
  }
}

ImagePtr Guest::freeze(LayerTarget target, ExitHold::Token hold) {
  if (!whyUntracked_.empty()) {
    throw Error("LIVE_UNAVAILABLE", "This guest cannot be frozen: " + whyUntracked_ + ".");
  }
  for (const auto deadline = Clock::now() + kDiscardTimeout; Clock::now() < deadline;) {
    {
      const std::lock_guard lock(mutex_);
      if (closing_ || process_->hasExited()) {
        throw Error("PARENT_LOST",
                    "Process " + std::to_string(pid()) + " has ended, and its memory with it.");
      }
      const ImagePtr below = captures_.top(pages_.dirty());
      if (pages_.protectAll()) return capture(below, std::move(target), std::move(hold));
    }
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  throw Error("CAPTURE_FAILED", "The guest keeps discarding memory. Pause it before freeze().");
}

// Called under the lock, with everything protected.
ImagePtr Guest::capture(const ImagePtr& below, LayerTarget target, ExitHold::Token hold) {
  const auto onSettled = [weak = weak_from_this()](const FrozenMemory& frozen, const ImagePtr& image) {
    const auto guest = weak.lock();
    if (!guest) return;
    std::unique_lock lock(guest->mutex_);
    ImagePtr former = guest->captures_.settle(frozen, image);
    lock.unlock();
    guest->engine_.dispose(std::move(former));
  };
  auto frozen = std::make_shared<FrozenMemory>(reader_, exitHold_->keep(std::move(hold)), pages_.dirty(),
                                               pages_.dirtyContents(), onSettled);
  ImagePtr image = Image::capture(below, frozen, std::move(target), engine_.scheduler, Engine::kResumeTime);
  image->ancestry().descendFrom(below->ancestry(), pages_.dirty(), pages_.written());
  captures_.push(image, std::move(frozen));
  pages_.startNextCapture();
  hasBegunCapture_ = true;
  return image;
}

}  // namespace vmfork
