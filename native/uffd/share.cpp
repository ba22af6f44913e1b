#include "uffd/share.hpp"

namespace vmfork {

Share::Share(Ancestry::Choice choice, uint32_t imagePages)
    : pages_(std::move(choice.pages)),
      changed_(std::move(choice.changed)),
      whole_{0, imagePages},
      used_(blocksFor(imagePages)) {}

Share::~Share() {
  release(whole_, [](BlockNumber) { return true; });
}

bool Share::tryUse(BlockNumber block) {
  if (!used_.has(block) && pages_->tryUse(block)) used_.add(block);
  return used_.has(block);
}

PageMask Share::offer(BlockNumber block, const Image& image, bool isUntouched) {
  const PageRange range = PageRange::ofBlocks(block).within(whole_);
  const bool isHeld = tryUse(block);
  if (isHeld && !isChanged(block)) return range.maskIn(block);
  if (!isHeld && (isChanged(block) || !isUntouched || pages_->isZeros(block))) return 0;

  alignas(kPageBytes) std::array<std::byte, 2 * kBlockBytes> bytes;
  const PageBuffer ours{bytes.data(), range.first};
  image.read(range, ours);
  PageMask found = 0;
  if (isHeld) {
    // Most of a dirty block is often as it was.
    const PageBuffer theirs{bytes.data() + kBlockBytes, range.first};
    pages_->read(range, theirs);
    for (PageNumber page = range.first; page < range.end(); ++page) {
      if (std::memcmp(ours.at(page), theirs.at(page), kPageBytes) == 0) found |= bitOf(page);
    }
    return found;
  }
  for (PageNumber page = range.first; page < range.end(); ++page) {
    if (isZeroPage(ours.at(page))) continue;
    pages_->stock(range, ours);
    used_.add(block);
    return range.maskIn(block);
  }
  pages_->markZeros(block);
  return 0;
}

void Share::release(PageRange range, const std::function<bool(BlockNumber)>& test) {
  for (BlockNumber first = used_.next(range.firstBlock()); first < range.endBlock();) {
    BlockNumber end = first;
    for (; end < range.endBlock() && used_.has(end) && test(end); ++end) used_.remove(end);
    pages_->release(PageRange::ofBlocks(first, end - first));
    first = used_.next(end + 1);
  }
}

}  // namespace vmfork
