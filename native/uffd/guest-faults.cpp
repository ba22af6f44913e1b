#include <array>

#include "uffd/guest.hpp"

namespace vmfork {
namespace {

// A turn reads this many batches of events at most. Other guests then come first.
constexpr int kBatchesPerTurn = 8;
// Prefetching pauses this often to look for new faults.
constexpr uint32_t kPagesBetweenLooks = 16;

}  // namespace

bool Guest::serve() {
  try {
    for (int batches = serveEvents(); batches < kBatchesPerTurn && !closing_;) {
      if (prefetcher_.hasGuesses()) {
        prefetch();
        // Or another guest's fault could wait a whole time slice behind these guesses.
        std::this_thread::yield();
        batches += serveEvents();
      } else if (!prefetcher_.isHolding() && busyPoll_.tryBriefly([this] { return serveEvents(); })) {
        ++batches;
      } else {
        break;
      }
    }
    if (const auto held = prefetcher_.takeHeld()) wake(*held);
  } catch (...) {
    close(currentError());
  }
  return !closing_;
}

bool Guest::serveEvents() {
  std::array<uffd_msg, 16> buffer;
  std::span<const uffd_msg> events;
  {
    // A discard goes ahead as soon as its event is read, so no freeze may come before it is recorded.
    const auto lock = lockForFault();
    events = userfault_.readEvents(buffer);
    for (const uffd_msg& event : events) {
      if (event.event != UFFD_EVENT_REMOVE) continue;
      for (const Layout::Region& region : layout_.regions()) {
        const PageRange pages = region.pagesBetween(event.arg.remove.start, event.arg.remove.end);
        pages_.discard(pages);
        if (share_ != nullptr)
          share_->release(pages, [this](BlockNumber block) { return pages_.mappedIn(block) == 0; });
      }
    }
  }
  const Clock::time_point start = Clock::now();
  for (const uffd_msg& event : events) {
    if (event.event != UFFD_EVENT_PAGEFAULT) continue;
    const std::optional<PageNumber> page = layout_.pageAt(event.arg.pagefault.address);
    if (!page) throw Error("HANDSHAKE_FAILED", "A fault came from outside the regions in the handshake.");
    if ((event.arg.pagefault.flags & UFFD_PAGEFAULT_FLAG_WP) != 0) {
      serveWrite(*page);
    } else {
      serveMissing(*page, (event.arg.pagefault.flags & UFFD_PAGEFAULT_FLAG_WRITE) != 0);
    }
    counters_.latency.add(Clock::now() - start);
  }
  return !events.empty();
}

void Guest::serveWrite(PageNumber page) {
  const auto lock = lockForFault();
  counters_.writeFaults += 1;
  if (pages_.mappedIn(blockOf(page)) != 0) {
    if (letsSiblingLead(page, true)) return;
    followSiblings({blockOf(page), true});
  }
  const PageRange planned = planUnprotect(pages_, page, layout_.regionOf(page).pages);
  const PageRange pages = share_ != nullptr ? spareTripwire(page, planned) : planned;
  if (share_ != nullptr) noteWrites(pages);
  const bool holds = !toCopy_.empty();
  const auto result = pages_.unprotect(pages, !holds);
  copyAhead(holds ? std::optional(page) : std::nullopt);
  if (result == GuestPages::Unprotected::Interrupted) wake(page);
  if (result == GuestPages::Unprotected::NoRoom && parked_.add(page)) {
    if (pages_.markDelayed(blockOf(page))) account_->countRefusal();
    captures_.hurry(engine_.scheduler);
    engine_.timers.after(kRoomDelay, [resume = resumerOf(page)] { resume({}); });
  }
  if (pages_.takeCooling()) scheduleProtection(GuestPages::currentTick() + 1);
}

void Guest::serveMissing(PageNumber page, bool forWriting) {
  auto lock = lockForFault();
  counters_.missingFaults += 1;
  if (captures_.base()) captures_.base()->standBack(Engine::kFaultTime);
  pages_.doubt(page);
  if (pages_.isPresent(page)) {
    remap(page);
    return wake(page);
  }
  if (prefetcher_.holdsBack(page)) return;
  const PageRange region = layout_.regionOf(page).pages;
  const bool isExpected = prefetcher_.expectsWriteTo(page);
  const bool shares = share_ != nullptr && !isExpected;
  const Fill planned{planFill(pages_, page, region, fillPages_), forWriting || isExpected,
                     shares ? Fill::Source::Either : Fill::Source::Private};
  if (shares) {
    if (letsSiblingLead(page, false)) return;
    followSiblings({blockOf(page), false});
    mapHeld(planAround(pages_, page, region), page);
    copyAhead(std::nullopt);
  }
  lock.unlock();

  try {
    if (!fillAround(page, planned)) wake(page);
  } catch (const NotFetched& absent) {
    if (parked_.add(page)) absent.fetch(resumerOf(page));
    return;
  }
  if (!isExpected) prefetcher_.noteFault(page, planned);
  if (shares) stockAhead(page, planned);
}

// The guest runs on as soon as its own block is there, and waits for the download of no page but its own.
bool Guest::fillAround(PageNumber page, Fill planned) {
  try {
    return fill(
        {planned.pages.within(PageRange::ofBlocks(blockOf(page))), planned.forWriting, planned.source}, true);
  } catch (const NotFetched&) {
    return fill({{page, 1}, planned.forWriting}, true);
  }
}

// The request lies within one block. The image is read without the lock, since that can wait for a disk.
bool Guest::fill(Fill request, bool isForFault) {
  if (share_ != nullptr && request.source != Fill::Source::Private && mapOffered(request, isForFault))
    return true;
  if (request.source == Fill::Source::Shared) return false;
  const BlockNumber block = request.pages.firstBlock();
  auto lock = lockForFault();
  const PageMask absent = pages_.absentOf(request.pages);
  const PageMask fromImage = absent & ~pages_.discardedIn(block);
  const ImagePtr image = captures_.base();
  if (absent == 0 || !image) return false;
  lock.unlock();

  alignas(kPageBytes) std::array<std::byte, kBlockBytes> bytes;
  const PageBuffer buffer{bytes.data(), firstPageOf(block)};
  forEachRun(block, fromImage, [&](PageRange run) { image->read(run, buffer); });

  lock = lockForFault();
  const bool complete =
      pages_.install(block, absent, buffer, request.forWriting, prefetcher_.tripwireIn(block));
  if (pages_.takeCooling()) scheduleProtection(GuestPages::currentTick() + 1);
  return complete;
}

void Guest::prefetch() {
  const auto filled = [this] { return counters_.filledPages.get() + counters_.mappedPages.get(); };
  for (uint32_t pages = 0; pages < kPagesBetweenLooks && prefetcher_.hasGuesses();) {
    const auto [guess, isReplay] = prefetcher_.takeGuess();
    pages += guess.pages.count;
    const int64_t before = filled();
    try {
      // A trail may come from a guest that was laid out differently.
      if (layout_.regionOf(guess.pages.first).pages.contains(guess.pages.end() - 1)) fill(guess, false);
    } catch (const NotFetched&) {
      prefetcher_.dropGuesses();
    } catch (const Error& error) {
      // If the guest does want the page, its own fault ends it.
      engine_.report("prefetching a page", error);
      prefetcher_.dropGuesses();
    }
    if (isReplay) counters_.replayedPages += filled() - before;
  }
}

// Waking a thread whose fault is not resolved makes it fault again.
void Guest::wake(PageNumber page) const {
  userfault_.wake(layout_.addressesOf({page, 1}));
}

Outcome::Listener Guest::resumerOf(PageNumber page) {
  return [weak = weak_from_this(), page](const Outcome::Failure& failure) {
    const auto guest = weak.lock();
    if (!guest) return;
    guest->parked_.remove(page);
    failure ? guest->close(failure) : guest->wake(page);
  };
}

std::unique_lock<std::mutex> Guest::lockForFault() {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (lock) return lock;
  faultWaits_ = true;
  lock.lock();
  faultWaits_ = false;
  faultWaits_.notify_all();
  return lock;
}

}  // namespace vmfork
