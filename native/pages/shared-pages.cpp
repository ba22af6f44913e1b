#include "pages/shared-pages.hpp"

#include "os/error.hpp"

namespace vmfork {
namespace {

// Others may be waiting to stock a block.
constexpr uint32_t kBlocksPerRelease = 32;

}  // namespace

SharedPages::SharedPages(uint32_t imagePages)
    : file_(File::createInMemory("vmfork-shared")),
      readOnly_(File::openForReading("/proc/self/fd/" + std::to_string(file_.fd()))),
      users_(blocksFor(imagePages) * sizeof(uint32_t)) {
  file_.resize(bytesIn(imagePages));
  // Or whoever has the other descriptor could open it again for writing.
  check(::fchmod(file_.fd(), 0400), "fchmod");
}

bool SharedPages::holds(BlockNumber block) const {
  const uint32_t users = usersOf(block);
  return users != 0 && users != kZeros;
}

bool SharedPages::tryUse(BlockNumber block) {
  for (uint32_t users = usersOf(block); users != 0 && users != kZeros;) {
    if (usersOf(block).compare_exchange_weak(users, users + 1)) return true;
  }
  return false;
}

void SharedPages::stock(PageRange block, PageBuffer bytes) {
  const std::lock_guard lock(mutex_);
  if (tryUse(block.firstBlock())) return;
  file_.writeAt(bytesIn(block.first),
                std::span<const std::byte>(bytes.at(block.first), bytesIn(block.count)));
  ++heldBlocks_;
  usersOf(block.firstBlock()) = 1;
}

void SharedPages::release(PageRange blocks) {
  for (BlockNumber first = blocks.firstBlock(); first < blocks.endBlock(); first += kBlocksPerRelease) {
    const PageRange part{first, std::min(kBlocksPerRelease, blocks.endBlock() - first)};
    const std::lock_guard lock(mutex_);
    uint32_t unused = 0;
    for (BlockNumber block = first; block < part.end(); ++block) {
      if (--usersOf(block) == 0) unused |= 1U << (block - first);
    }
    heldBlocks_ -= std::popcount(unused);
    forEachRunWhere(
        part, [&](BlockNumber block) { return (unused >> (block - first) & 1) != 0; },
        [&](PageRange run) { file_.discard(run.first * kBlockBytes, run.count * kBlockBytes); });
  }
}

void SharedPages::read(PageRange range, PageBuffer out) const {
  if (!file_.readAt(bytesIn(range.first), {out.at(range.first), bytesIn(range.count)})) {
    throw systemError("read", file_.name(), EIO);
  }
}

}  // namespace vmfork
