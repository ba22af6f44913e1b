#include "uffd/fill-plan.hpp"

namespace vmfork {
namespace {

constexpr uint32_t kMaxFillBlocks = 16;
// Fewer, because each may have to be preserved while the guest waits.
constexpr uint32_t kMaxUnprotectBlocks = 4;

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

}  // namespace vmfork
