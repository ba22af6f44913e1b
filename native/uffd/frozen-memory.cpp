#include "uffd/frozen-memory.hpp"

#include <array>

namespace vmfork {

FrozenMemory::FrozenMemory(std::shared_ptr<Process> process, Layout layout, BlockSet blocks,
                           std::vector<Contents> contents, SettledListener onSettled)
    : process_(std::move(process)),
      layout_(std::move(layout)),
      blocks_(std::move(blocks)),
      contents_(std::move(contents)),
      onSettled_(std::move(onSettled)) {}

bool FrozenMemory::hasFailed() const {
  const std::lock_guard lock(mutex_);
  return failure_.has_value();
}

uint32_t FrozenMemory::preserve(BlockNumber block) {
  const PageMask pages = contents_[block].present;
  if (pages == 0 || !needs(block)) return 0;
  try {
    Copy copy(new std::byte[bytesIn(std::bit_width(pages))]);
    readGuest(block, pages, {copy.get(), firstPageOf(block)});
    const std::lock_guard lock(mutex_);
    if (block >= releasedBefore_ && !failure_) copies_.emplace(block, std::move(copy));
    return std::popcount(pages);
  } catch (...) {
    onAbandoned(currentError());
    return 0;
  }
}

void FrozenMemory::lose(BlockNumber block, PageMask pages) {
  if ((pages & contents_[block].present) == 0 || !needs(block)) return;
  onAbandoned({"CAPTURE_FAILED",
               "The guest discarded memory before its capture was drained. Keep a VM that has a balloon or "
               "memory hotplug paused until `drained`."});
}

bool FrozenMemory::read(BlockNumber block, PageMask pages, PageBuffer out) {
  const PageMask present = pages & contents_[block].present;
  Whereabouts place = locate(block);
  if (place.isInGuest() && present != 0) {
    try {
      readGuest(block, present, out);
    } catch (const Error&) {
      if (locate(block).isInGuest()) throw;
    }
    place = locate(block);
  }
  if (place.released) return false;
  if (place.copy) {
    const PageBuffer copy{place.copy.get(), firstPageOf(block)};
    forEachRun(block, present, [&](PageRange run) {
      std::memcpy(out.at(run.first), copy.at(run.first), bytesIn(run.count));
    });
  }
  forEachRun(block, pages & ~present, [&](PageRange run) { out.zero(run); });
  return true;
}

void FrozenMemory::releaseBefore(BlockNumber end) {
  decltype(copies_) freedAfterUnlock;
  const std::lock_guard lock(mutex_);
  releasedBefore_ = end;
  while (!copies_.empty() && copies_.begin()->first < end) {
    freedAfterUnlock.insert(copies_.extract(copies_.begin()));
  }
}

void FrozenMemory::onAbandoned(const Error& reason) {
  decltype(copies_) freedAfterUnlock;
  const std::lock_guard lock(mutex_);
  if (!failure_) failure_ = reason;
  freedAfterUnlock.swap(copies_);
}

FrozenMemory::Whereabouts FrozenMemory::locate(BlockNumber block) const {
  const std::lock_guard lock(mutex_);
  if (block < releasedBefore_) return {.released = true, .copy = {}};
  if (failure_) throw Error(*failure_);
  const auto found = copies_.find(block);
  return {.released = false, .copy = found == copies_.end() ? nullptr : found->second};
}

bool FrozenMemory::needs(BlockNumber block) const {
  const std::lock_guard lock(mutex_);
  return !failure_ && block >= releasedBefore_ && !copies_.contains(block);
}

void FrozenMemory::readGuest(BlockNumber block, PageMask pages, PageBuffer out) const {
  std::array<iovec, kBlockPages / 2> local{};
  std::array<iovec, kBlockPages / 2> remote{};
  size_t count = 0;
  forEachRun(block, pages, [&](PageRange run) {
    const AddressRange source = layout_.addressesOf(run);
    local[count] = {out.at(run.first), source.bytes};
    remote[count++] = {reinterpret_cast<void*>(source.start), source.bytes};
  });
  process_->readMemory(std::span(local).first(count), std::span(remote).first(count));
}

}  // namespace vmfork
