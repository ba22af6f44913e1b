#include "uffd/guest.hpp"

namespace vmfork {
namespace {

// With this many blocks of a stretch in the file, or in a row in the guest, the rest is wanted too.
constexpr uint32_t kDenseBlocks = 4;

}  // namespace

// Called under the lock, for pages of one block. Returns whether they can be mapped from the file at once.
// Comparing a changed block takes longer, so that is at most queued, and the guest does not wait for it.
bool Guest::claimHeld(PageRange pages, bool queuesChanged) {
  const BlockNumber block = pages.firstBlock();
  if ((pages_.presentIn(block) | pages_.discardedIn(block)) != 0) return false;
  if (!share_->isChanged(block)) return !pages_.isWritable(block) && share_->tryUse(block);
  if (queuesChanged && !share_->uses(block) && share_->pages()->holds(block))
    prefetcher_.guess({pages, false, Fill::Source::Shared});
  return false;
}

// Called under the lock, before the guest is woken: it costs little, and spares the guest many faults.
void Guest::mapHeld(PageRange window, PageNumber faulting) {
  const bool isWide = window.count > stretchOf(faulting, window).count;
  const auto takes = [&](BlockNumber block) {
    return block != blockOf(faulting) && claimHeld(PageRange::ofBlocks(block).within(window), isWide);
  };
  const PageRange blocks{window.firstBlock(), window.endBlock() - window.firstBlock()};
  forEachRunWhere(blocks, takes, [&](PageRange run) {
    pages_.map(PageRange::ofBlocks(run.first, run.count).within(window));
  });
}

void Guest::stockAhead(PageNumber page, Fill planned) {
  const PageRange stretch = stretchOf(page, layout_.regionOf(page).pages);
  uint32_t held = 0;
  uint32_t lacking = 0;
  for (BlockNumber block = stretch.firstBlock(); block < stretch.endBlock(); ++block) {
    held += share_->pages()->holds(block) ? 1 : 0;
    lacking += share_->uses(block) ? 0 : 1;
  }
  const bool sweeps = planned.pages.count >= kDenseBlocks * kBlockPages && share_->uses(blockOf(page));
  if (lacking == 0 || (held < kDenseBlocks && !sweeps)) return;
  const PageNumber own = firstPageOf(blockOf(page));
  prefetcher_.guess({{own, stretch.end() - own}, false, Fill::Source::Shared});
  prefetcher_.guess({{stretch.first, own - stretch.first}, false, Fill::Source::Shared});
}

// Maps all that the file can give of the request's block. Returns whether that leaves nothing to copy.
bool Guest::mapOffered(Fill request, bool isForFault) {
  const BlockNumber block = request.pages.firstBlock();
  const PageRange whole = PageRange::ofBlocks(block).within(layout_.regionOf(request.pages.first).pages);
  auto lock = lockForFault();
  const ImagePtr image = captures_.base();
  const PageMask open = pages_.absentOf(whole) & ~pages_.discardedIn(block);
  const bool wasCompared = share_->isChanged(block) && pages_.mappedIn(block) != 0;
  if (!image || open == 0 || wasCompared) return false;
  lock.unlock();

  const PageMask offered = open & share_->offer(block, *image, open == whole.maskIn(block));
  if (offered == 0) return false;
  follower_.note({block, false});
  lock = lockForFault();
  // Only a fault's own block, since the request to write may mean nothing, and a guess of it even less.
  if (isForFault && request.forWriting) pages_.makeWritable(block);
  forEachRun(block, offered & pages_.absentOf(whole) & ~pages_.discardedIn(block),
             [&](PageRange run) { pages_.map(run); });
  if (pages_.takeCooling()) scheduleProtection(GuestPages::currentTick() + 1);
  return pages_.absentOf(request.pages) == 0;
}

// Called under the lock, for a fault on a page that was filled before.
void Guest::remap(PageNumber page) {
  if ((pages_.mappedIn(blockOf(page)) & bitOf(page)) == 0 || !reader_) return;
  reader_->beginRemap();
  pages_.remap(blockOf(page));
  reader_->endRemap();
}

// Called under the lock, with the pages that a write fault would unprotect. A guest that sweeps into absent
// memory is quicker with copies than with shared pages that it then writes to, but only if it does write.
PageRange Guest::spareTripwire(PageNumber page, PageRange range) {
  const PageRange region = layout_.regionOf(page).pages;
  if ((bitOf(page) & kTripwire) != 0) {
    if (pages_.isWritable(blockOf(page))) prefetcher_.expectWrites(planWrites(pages_, page, region));
    return range;
  }
  if (page % kBlockPages != 0 || page == region.first || !pages_.isWritable(blockOf(page) - 1)) return range;
  for (BlockNumber next = blockOf(page) + 1; next <= range.endBlock() && next < region.endBlock(); ++next) {
    if (pages_.presentIn(next) == 0) return {page, firstPageOf(next) - page - std::popcount(kTripwire)};
  }
  return range;
}

}  // namespace vmfork
