#include "uffd/frozen-memory.hpp"

#include <algorithm>

namespace vmfork {

FrozenMemory::FrozenMemory(std::shared_ptr<GuestReader> reader, ExitHold::Token hold, BlockSet blocks,
                           std::vector<Contents> contents, SettledListener onSettled)
    : reader_(std::move(reader)),
      blocks_(std::move(blocks)),
      contents_(std::move(contents)),
      onSettled_(std::move(onSettled)),
      hold_(std::move(hold)) {}

bool FrozenMemory::hasFailed() const {
  const std::lock_guard lock(mutex_);
  return failure_.has_value();
}

std::optional<uint32_t> FrozenMemory::preserve(BlockNumber block, SetAsideAccount& account) {
  const PageMask pages = contents_[block].present;
  if (pages == 0 || !needs(block)) return 0;
  try {
    Copy copy = account.take();
    if (!copy) return std::nullopt;
    const BlockRequest request{block, pages, {copy.get(), firstPageOf(block)}};
    readGuest({&request, 1});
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
  const BlockRequest request{block, pages, out};
  try {
    if (locate(block).isInGuest()) readGuest({&request, 1});
  } catch (const Error&) {
    if (locate(block).isInGuest()) throw;
  }
  return finishRead(request);
}

void FrozenMemory::readAll(std::span<const BlockRequest> requests) {
  const auto isInGuest = [this](const BlockRequest& request) { return locate(request.block).isInGuest(); };
  if (!std::ranges::all_of(requests, isInGuest)) return PageSource::readAll(requests);
  try {
    readGuest(requests);
  } catch (const Error&) {
    // They may have been set aside meanwhile.
    return PageSource::readAll(requests);
  }
  for (const BlockRequest& request : requests) finishRead(request);
}

// What was read from the guest counts only if the block has not been set aside since.
bool FrozenMemory::finishRead(const BlockRequest& request) const {
  const BlockNumber block = request.block;
  const PageBuffer out = request.out;
  const PageMask present = request.pages & contents_[block].present;
  const Whereabouts place = locate(block);
  if (place.released) return false;
  if (place.copy) {
    const PageBuffer copy{place.copy.get(), firstPageOf(block)};
    forEachRun(block, present, [&](PageRange run) {
      std::memcpy(out.at(run.first), copy.at(run.first), bytesIn(run.count));
    });
  }
  forEachRun(block, request.pages & ~present, [&](PageRange run) { out.zero(run); });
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

void FrozenMemory::onSettled(const std::shared_ptr<Image>& image) {
  onSettled_(*this, image);
  ExitHold::Token hold;
  const std::lock_guard lock(mutex_);
  hold.swap(hold_);
}

void FrozenMemory::onAbandoned(const Error& reason) {
  decltype(copies_) freedAfterUnlock;
  ExitHold::Token hold;
  const std::lock_guard lock(mutex_);
  if (!failure_) failure_ = reason;
  freedAfterUnlock.swap(copies_);
  hold.swap(hold_);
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

void FrozenMemory::readGuest(std::span<const BlockRequest> requests) const {
  std::vector<BlockRequest> present(requests.begin(), requests.end());
  for (BlockRequest& request : present) request.pages &= contents_[request.block].present;
  reader_->read(present, [this](BlockNumber block) { return contents_[block].mapped; });
}

}  // namespace vmfork
