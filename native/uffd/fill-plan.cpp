#include "uffd/fill-plan.hpp"

namespace vmfork {
namespace {

constexpr uint32_t kMaxFillBlocks = 16;
// Fewer, because each may have to be preserved while the guest waits.
constexpr uint32_t kMaxUnprotectBlocks = 4;
constexpr uint32_t kStretchBlocks = 32;
constexpr uint32_t kMaxAroundBlocks = 512;

// How many blocks just before a page pass the test. It needs no state, so any number of sweeps can run.
template <typename Test>
uint32_t streakBefore(PageNumber page, PageRange region, uint32_t limit, Test test) {
  if (page % kBlockPages != 0) return 0;
  uint32_t count = 0;
  while (count < limit && blockOf(page) - count > region.firstBlock() && test(blockOf(page) - count - 1))
    ++count;
  return count;
}

// Whether a guest that wants this page is likely to want the rest of its block. Two scattered touches
// share a block by chance too often to count.
bool isDense(PageMask present, PageNumber page) {
  const unsigned bit = bitOf(page);
  return (present & (bit << 1 | bit >> 1)) != 0 || std::popcount(present) >= 2;
}

PageRange alignedAround(PageNumber page, uint32_t blocks, PageRange region) {
  return PageRange::ofBlocks(blockOf(page) / blocks * blocks, blocks).within(region);
}

}  // namespace

PageRange planFill(const GuestPages& pages, PageNumber page, PageRange region, uint32_t fixedPages) {
  if (fixedPages != 0) return PageRange{page / fixedPages * fixedPages, fixedPages}.within(region);
  const auto isFull = [&](BlockNumber block) { return pages.presentIn(block) == kWholeBlock; };
  const uint32_t streak = streakBefore(page, region, kMaxFillBlocks, isFull);
  if (streak == 0 && !isDense(pages.presentIn(blockOf(page)), page)) return {page, 1};
  return PageRange::ofBlocks(blockOf(page), std::max(streak, 1U)).within(region);
}

PageRange planUnprotect(const GuestPages& pages, PageNumber page, PageRange region) {
  const auto isWritable = [&](BlockNumber block) { return pages.isWritable(block); };
  const uint32_t streak = streakBefore(page, region, 2 * kMaxUnprotectBlocks, isWritable);
  return PageRange::ofBlocks(blockOf(page), std::max(streak / 2, 1U)).within(region);
}

PageRange stretchOf(PageNumber page, PageRange region) {
  return alignedAround(page, kStretchBlocks, region);
}

PageRange planAround(const GuestPages& pages, PageNumber page, PageRange region) {
  for (uint32_t blocks = kMaxAroundBlocks; blocks > kStretchBlocks; blocks /= 2) {
    const PageRange window = alignedAround(page, blocks, region);
    uint32_t mapped = 0;
    for (BlockNumber block = window.firstBlock(); block < window.endBlock(); ++block) {
      mapped += pages.mappedIn(block) != 0 ? 1 : 0;
    }
    if (4 * mapped >= blocks) return window;
  }
  return stretchOf(page, region);
}

PageRange planWrites(const GuestPages& pages, PageNumber page, PageRange region) {
  const BlockNumber first = blockOf(page) + 1;
  const auto isWritable = [&](BlockNumber block) { return pages.isWritable(block); };
  const uint32_t streak = streakBefore(firstPageOf(first), region, kMaxFillBlocks, isWritable);
  BlockNumber end = first;
  while (end < first + streak && end < region.endBlock() && pages.presentIn(end) == 0) ++end;
  return PageRange::ofBlocks(first, end - first).within(region);
}

}  // namespace vmfork
