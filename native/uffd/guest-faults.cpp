#include <array>

#include "uffd/guest.hpp"

namespace vmfork {
namespace {

// A turn reads this many batches of events at most. Other guests then come first.
constexpr int kBatchesPerTurn = 8;
// Filling ahead pauses this often to look for new faults.
constexpr uint32_t kPagesBetweenLooks = 16;

// The part of a fill that lies in its first block.
Fill firstPieceOf(const Fill& fill) {
  return {fill.pages.within(PageRange::ofBlocks(fill.pages.firstBlock())), fill.forWriting};
}

Fill takePiece(std::deque<Fill>& queue) {
  const Fill piece = firstPieceOf(queue.front());
  PageRange& rest = queue.front().pages;
  rest = {piece.pages.end(), rest.count - piece.pages.count};
  if (rest.count == 0) queue.pop_front();
  return piece;
}

}  // namespace

bool Guest::serve() {
  try {
    for (int batches = serveEvents(); batches < kBatchesPerTurn && !closing_;) {
      if (!nextQueue().empty()) {
        fillAhead();
        batches += serveEvents();
      } else if (!held_ && lingerer_.tryBriefly([this] { return serveEvents(); })) {
        ++batches;
      } else {
        break;
      }
    }
    releaseHeld();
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
        pages_.discard(region.pagesBetween(event.arg.remove.start, event.arg.remove.end));
      }
    }
  }
  const Clock::time_point start = Clock::now();
  for (const uffd_msg& event : events) {
    if (event.event != UFFD_EVENT_PAGEFAULT) continue;
    serveFault(event.arg.pagefault.address, event.arg.pagefault.flags);
    counters_.latency.add(Clock::now() - start);
  }
  return !events.empty();
}

void Guest::serveFault(Address address, uint64_t flags) {
  const std::optional<PageNumber> page = layout_.pageAt(address);
  if (!page) throw Error("HANDSHAKE_FAILED", "A fault came from outside the regions in the handshake.");
  const PageRange region = layout_.regionOf(*page).pages;
  // Waking a thread whose fault is not resolved makes it fault again, after the events that were in the way.
  const auto wake = [&] { userfault_.wake(layout_.addressesOf({*page, 1})); };

  auto lock = lockForFault();
  if ((flags & UFFD_PAGEFAULT_FLAG_WP) != 0) {
    counters_.writeFaults += 1;
    if (!pages_.unprotect(planUnprotect(pages_, *page, region))) wake();
    if (pages_.takeCooling()) scheduleProtection(GuestPages::currentTick() + 1);
    return;
  }
  counters_.missingFaults += 1;
  engine_.background.standBack(Engine::kFaultTime);
  pages_.doubt(*page);
  if (pages_.isPresent(*page)) return wake();
  if (holdBehindReplay(*page)) return;
  const Fill whole{planFill(pages_, *page, region, fillPages_), (flags & UFFD_PAGEFAULT_FLAG_WRITE) != 0};
  lock.unlock();

  // The guest runs on as soon as its own block is there.
  const PageRange first = whole.pages.within(PageRange::ofBlocks(blockOf(*page)));
  if (!fill({first, whole.forWriting})) wake();
  if (first.count < whole.pages.count) readAhead_.push_back(whole);
  walker_.step(*page, whole, replay_);
}

// The request lies within one block. The image is read without the lock, since that can wait for a disk.
bool Guest::fill(Fill request) {
  const BlockNumber block = request.pages.firstBlock();
  auto lock = lockForFault();
  const PageMask absent = request.pages.maskIn(block) & ~pages_.presentIn(block);
  const ImagePtr image = captures_.base();
  if (absent == 0 || !image) return false;
  lock.unlock();

  alignas(kPageBytes) std::array<std::byte, kBlockBytes> bytes;
  const PageBuffer buffer{bytes.data(), firstPageOf(block)};
  forEachRun(block, absent, [&](PageRange run) { image->read(run, buffer); });

  lock = lockForFault();
  const bool complete = pages_.install(block, absent, buffer, request.forWriting);
  if (pages_.takeCooling()) scheduleProtection(GuestPages::currentTick() + 1);
  return complete;
}

// A guest that has caught up with a replay would fault again on every block. It gets no further by that, so
// its page goes to the end of the queue, and it then finds the rest filled. Called under the lock.
bool Guest::holdBehindReplay(PageNumber page) {
  dropFilledPieces();
  if (replay_.empty() || !firstPieceOf(nextQueue().front()).pages.contains(page)) return false;
  if (held_ && !pages_.isPresent(*held_)) return false;
  releaseHeld();
  held_ = page;
  replay_.push_back(takePiece(nextQueue()));
  walker_.hasten(replay_);
  return true;
}

// Read-ahead and replay overlap. Called under the lock.
void Guest::dropFilledPieces() {
  while (!nextQueue().empty()) {
    const PageRange pages = firstPieceOf(nextQueue().front()).pages;
    if ((pages.maskIn(pages.firstBlock()) & ~pages_.presentIn(pages.firstBlock())) != 0) return;
    takePiece(nextQueue());
  }
}

// If the replay did not get to its page, the guest faults again.
void Guest::releaseHeld() {
  if (const auto page = std::exchange(held_, std::nullopt)) userfault_.wake(layout_.addressesOf({*page, 1}));
}

void Guest::fillAhead() {
  std::deque<Fill>& queue = nextQueue();
  const int64_t before = counters_.filledPages.get();
  for (uint32_t pages = 0; pages < kPagesBetweenLooks && !queue.empty();) {
    const Fill piece = takePiece(queue);
    pages += piece.pages.count;
    try {
      // A trail may come from a guest that was laid out differently.
      if (layout_.regionOf(piece.pages.first).pages.contains(piece.pages.end() - 1)) fill(piece);
    } catch (const Error&) {
      // A guess that fails harms nobody. If the guest does want the page, its fault reports the error.
      queue.clear();
    }
  }
  if (&queue == &replay_) counters_.replayedPages += counters_.filledPages.get() - before;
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
