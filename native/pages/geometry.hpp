#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace vmfork {

// Pages and blocks are numbered by their position in Firecracker's memory file, or on a disk.
using PageNumber = uint32_t;
using BlockNumber = uint32_t;
// One bit for each page of a block.
using PageMask = uint16_t;

constexpr size_t kPageBytes = 4096;
constexpr uint32_t kBlockPages = 16;
constexpr size_t kBlockBytes = kBlockPages * kPageBytes;
constexpr PageMask kWholeBlock = 0xFFFF;
constexpr uint64_t kMaxImageBytes = uint64_t{1} << 42;

constexpr size_t bytesIn(uint64_t pages) {
  return pages * kPageBytes;
}
// An image has at least one page, and a disk may end inside its last.
constexpr uint32_t pagesFor(uint64_t bytes) {
  return std::max<uint64_t>(1, (bytes + kPageBytes - 1) / kPageBytes);
}
constexpr BlockNumber blockOf(PageNumber page) {
  return page / kBlockPages;
}
constexpr PageNumber firstPageOf(BlockNumber block) {
  return block * kBlockPages;
}
constexpr uint32_t blocksFor(uint32_t pages) {
  return (pages + kBlockPages - 1) / kBlockPages;
}
constexpr PageMask bitOf(PageNumber page) {
  return static_cast<PageMask>(1U << page % kBlockPages);
}

struct PageRange {
  PageNumber first = 0;
  uint32_t count = 0;

  static PageRange ofBlocks(BlockNumber first, uint32_t count = 1) {
    return {firstPageOf(first), count * kBlockPages};
  }

  PageNumber end() const { return first + count; }
  BlockNumber firstBlock() const { return blockOf(first); }
  BlockNumber endBlock() const { return count == 0 ? firstBlock() : blocksFor(end()); }
  bool contains(PageNumber page) const { return page >= first && page < end(); }

  PageRange within(PageRange bounds) const {
    const PageNumber start = std::max(first, bounds.first);
    return {start, std::max(start, std::min(end(), bounds.end())) - start};
  }

  PageMask maskIn(BlockNumber block) const {
    const PageRange part = within(ofBlocks(block));
    return static_cast<PageMask>(((1U << part.count) - 1) << part.first % kBlockPages);
  }
};

// Calls back with each run of consecutive pages in a block's mask.
template <typename Visit>
void forEachRun(BlockNumber block, unsigned mask, Visit visit) {
  while (mask != 0) {
    const unsigned start = std::countr_zero(mask);
    const unsigned count = std::countr_one(mask >> start);
    visit(PageRange{firstPageOf(block) + start, count});
    mask &= ~0U << (start + count);
  }
}

// Calls back with each longest run in `range` whose pages all satisfy `test`.
template <typename Test, typename Visit>
void forEachRunWhere(PageRange range, Test test, Visit visit) {
  for (PageNumber page = range.first; page < range.end(); ++page) {
    const PageNumber first = page;
    while (page < range.end() && test(page)) ++page;
    if (page > first) visit(PageRange{first, page - first});
  }
}

// A buffer that holds consecutive pages, addressed by page number.
struct PageBuffer {
  std::byte* data;
  PageNumber first;

  std::byte* at(PageNumber page) const { return data + bytesIn(page - first); }
  void zero(PageRange range) const { std::memset(at(range.first), 0, bytesIn(range.count)); }
};

inline bool isZeroPage(const std::byte* page) {
  return page[0] == std::byte{0} && std::memcmp(page, page + 1, kPageBytes - 1) == 0;
}

}  // namespace vmfork
