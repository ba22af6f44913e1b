#include "uffd/first-writers.hpp"

namespace vmfork {
namespace {

constexpr size_t kMaxWrittenBlocks = 65536;

}  // namespace

bool FirstWriters::note(BlockNumber block, const std::shared_ptr<PrivatePages>& guest) {
  const std::lock_guard lock(mutex_);
  if (writers_.size() == kMaxWrittenBlocks && !writers_.contains(block)) return false;
  Writer& first = writers_[block];
  // One that copies a sibling's pages never takes its place, or they would add up from guest to guest.
  if (first.pages == 0 && first.guest.expired()) first.guest = guest;
  return first.guest.lock() != guest;
}

PageMask FirstWriters::pagesIn(BlockNumber block) {
  std::unique_lock lock(mutex_);
  Writer& first = writers_.at(block);
  const std::shared_ptr<PrivatePages> guest = first.pages == kWholeBlock ? nullptr : first.guest.lock();
  lock.unlock();
  const std::optional<PageMask> found = guest ? guest->in(block) : std::nullopt;
  lock.lock();
  first.pages = found.value_or(first.pages);
  return first.pages;
}

}  // namespace vmfork
