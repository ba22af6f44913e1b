#include "uffd/guest-pages.hpp"

#include <array>

#include "os/threads.hpp"

namespace vmfork {
namespace {

using Result = Userfault::Result;

// The guest's faults wait while a slice is protected, and 2 MiB takes about 50 µs.
constexpr uint32_t kSliceBlocks = 32;
// Ticks until a written block is protected again: soon, then late, then not before the next capture.
// KVM refaults every page of a newly protected block even on a read, so a hot one is best left alone.
constexpr std::array<GuestPages::Tick, 2> kCoolingTicks{3, 120};
constexpr auto kDiscardPatience = std::chrono::microseconds(200);

int ticksBetween(GuestPages::Tick from, GuestPages::Tick to) {
  return static_cast<int16_t>(to - from);
}

// A discard whose event has been read blocks ioctls only until its thread runs again.
template <typename Call>
Result outlastDiscard(Call call) {
  Result result = call();
  if (result != Result::Changing) return result;
  const auto deadline = Clock::now() + kDiscardPatience;
  while (result == Result::Changing && Clock::now() < deadline) result = call();
  return result;
}

}  // namespace

GuestPages::Tick GuestPages::currentTick() {
  return static_cast<Tick>(Clock::now().time_since_epoch() / kTickPeriod);
}

GuestPages::GuestPages(const Userfault& userfault, const Layout& layout, const CaptureChain& captures,
                       uint32_t imagePages, bool tracksWrites, GuestCounters& counters)
    : userfault_(userfault),
      layout_(layout),
      captures_(captures),
      blockCount_(blocksFor(imagePages)),
      tracksWrites_(tracksWrites),
      counters_(counters),
      table_(blockCount_ * sizeof(Block)),
      blocks_(reinterpret_cast<Block*>(table_.data())),
      dirty_(blockCount_),
      writable_(blockCount_),
      writtenSinceListing_(blockCount_) {}

bool GuestPages::install(BlockNumber block, PageMask pages, PageBuffer bytes, bool forWriting,
                         PageMask tripwire) {
  // Without room the pages go in protected, and the write faults again.
  if (forWriting) makeWritable(block);
  pages &= ~blocks_[block].present;
  forEachRun(block, pages & blocks_[block].discarded, [&](PageRange run) { bytes.zero(run); });
  bool complete = true;
  // The tripwire comes first, since the guest runs on as soon as its own page is there.
  forEachRun(block, pages & tripwire,
             [&](PageRange run) { complete = complete && copyRun(run, bytes, true); });
  forEachRun(block, pages & ~tripwire,
             [&](PageRange run) { complete = complete && copyRun(run, bytes, false); });
  return complete;
}

bool GuestPages::map(PageRange run) {
  const bool writeProtect = !writable_.has(run.firstBlock());
  while (run.count > 0) {
    Userfault::Copied mapped{};
    outlastDiscard([&] { return (mapped = userfault_.map(layout_.addressesOf(run), writeProtect)).result; });
    if (mapped.result != Result::Done) return false;
    const PageRange done{run.first, static_cast<uint32_t>(mapped.bytes / kPageBytes)};
    for (BlockNumber block = done.firstBlock(); block < done.endBlock(); ++block) {
      blocks_[block].present |= done.maskIn(block);
      blocks_[block].mapped |= done.maskIn(block);
    }
    counters_.mappedPages += done.count;
    run = {done.end(), run.count - done.count};
  }
  return true;
}

// A page that is still there, shared or private by now, refuses.
void GuestPages::remap(BlockNumber block) {
  forEachRun(block, blocks_[block].mapped, [&](PageRange run) {
    for (PageNumber page = run.first; page < run.end();) {
      const auto mapped =
          userfault_.map(layout_.addressesOf({page, run.end() - page}), !writable_.has(block));
      page += std::max<uint32_t>(1, mapped.bytes / kPageBytes);
    }
  });
}

bool GuestPages::copyRun(PageRange run, PageBuffer bytes, bool isTripwire) {
  const BlockNumber block = run.firstBlock();
  const bool writeProtect = tracksWrites_ && (isTripwire || !writable_.has(block));
  while (run.count > 0) {
    Userfault::Copied copied{};
    const Result result = outlastDiscard([&] {
      copied = userfault_.copy(layout_.addressesOf(run), bytes.at(run.first), writeProtect);
      return copied.result;
    });
    if (result != Result::Done && result != Result::Present) return false;
    const PageRange done{run.first,
                         result == Result::Done ? static_cast<uint32_t>(copied.bytes / kPageBytes) : 1};
    if (result == Result::Done) {
      counters_.filledPages += done.count;
    } else {
      // A page that outlived the event of its discard may not be protected.
      if (!makeWritable(block)) {
        markDirty(block);
        if (userfault_.setProtection(layout_.addressesOf(done), true) != Result::Done) return false;
      }
      userfault_.wake(layout_.addressesOf(done));
    }
    blocks_[block].present |= done.maskIn(block);
    run = {done.end(), run.count - done.count};
  }
  return true;
}

GuestPages::Unprotected GuestPages::unprotect(PageRange range, bool wakes) {
  const BlockNumber first = range.firstBlock();
  BlockNumber end = first;
  while (end < range.endBlock() && makeWritable(end)) ++end;
  if (end == first) return Unprotected::NoRoom;
  const AddressRange addresses = layout_.addressesOf(range.within(PageRange::ofBlocks(first, end - first)));
  const Result result = outlastDiscard([&] { return userfault_.setProtection(addresses, false, wakes); });
  return result == Result::Done ? Unprotected::Done : Unprotected::Interrupted;
}

bool GuestPages::makeWritable(BlockNumber block) {
  if (!tracksWrites_ || writable_.has(block)) return true;
  const std::optional<uint32_t> preserved = captures_.preserve(block);
  if (!preserved) return false;
  counters_.preservedPages += *preserved;
  Block& state = blocks_[block];
  state.isDelayed = state.isFree = false;
  writtenSinceListing_.add(block);
  state.rewrites = dirty_.has(block) ? std::min<uint8_t>(state.rewrites + 1, kCoolingTicks.size()) : 0;
  if (state.rewrites < kCoolingTicks.size()) {
    state.due = currentTick() + kCoolingTicks[state.rewrites];
    cooling_ = true;
  }
  markDirty(block);
  writable_.add(block);
  counters_.writableBlocks += 1;
  return true;
}

void GuestPages::markDirty(BlockNumber block) {
  if (!dirty_.has(block)) counters_.dirtyBlocks += 1;
  dirty_.add(block);
}

void GuestPages::discard(PageRange range) {
  for (BlockNumber block = range.firstBlock(); block < range.endBlock(); ++block) {
    const PageMask pages = range.maskIn(block);
    captures_.lose(block, pages);
    // A guest reports all of its free memory at first, and most of that it has never touched.
    if (!wasAlwaysZeros(block)) markDirty(block);
    blocks_[block].present &= ~pages;
    blocks_[block].mapped &= ~pages;
    blocks_[block].discarded |= pages;
  }
  everDiscarded_ = true;
  counters_.discardedPages += range.count;
}

void GuestPages::markFree(PageRange range) {
  for (BlockNumber block = range.firstBlock(); block < range.endBlock(); ++block) {
    Block& state = blocks_[block];
    const bool isZeros = state.isFree || (state.present == 0 && state.discarded == kWholeBlock);
    if (range.maskIn(block) != kWholeBlock || writtenSinceListing_.has(block) || isZeros) continue;
    if (wasAlwaysZeros(block)) continue;
    state.isFree = true;
    state.discarded |= ~state.present;
    markDirty(block);
  }
}

bool GuestPages::wasAlwaysZeros(BlockNumber block) const {
  const PageMapPtr map = blocks_[block].present == 0 && captures_.base() ? captures_.base()->map() : nullptr;
  if (!map) return false;
  const PageRange pages = PageRange::ofBlocks(block).within({0, map->pages()});
  for (PageNumber page = pages.first; page < pages.end(); ++page) {
    if (!map->locate(page).isZeros()) return false;
  }
  return true;
}

void GuestPages::doubt(PageNumber page) {
  if (wasDiscarded(page)) blocks_[blockOf(page)].present &= ~bitOf(page);
}

bool GuestPages::isDue(BlockNumber block, std::optional<Tick> dueBy) const {
  const Block& state = blocks_[block];
  return !dueBy || (state.rewrites < kCoolingTicks.size() && ticksBetween(state.due, *dueBy) >= 0);
}

BlockNumber GuestPages::protectSlice(BlockNumber from, std::optional<Tick> dueBy) {
  BlockNumber first = writable_.next(from);
  while (first != BlockSet::kNone && !isDue(first, dueBy)) first = writable_.next(first + 1);
  if (first == BlockSet::kNone) return first;

  // One ioctl may span absent blocks, which cost nothing, but no others: those would lose their KVM mappings.
  const PageRange region = layout_.regionOf(firstPageOf(first)).pages;
  BlockNumber end = first;
  uint32_t taken = 0;
  for (BlockNumber block = first; block < region.endBlock() && block < end + kSliceBlocks; ++block) {
    if (writable_.has(block) && isDue(block, dueBy)) {
      end = block + 1;
      if (++taken == kSliceBlocks) break;
    } else if (blocks_[block].present != 0) {
      break;
    }
  }
  const AddressRange addresses = layout_.addressesOf(PageRange::ofBlocks(first, end - first).within(region));
  if (outlastDiscard([&] { return userfault_.setProtection(addresses, true); }) == Result::Done) {
    for (BlockNumber block = first; block < end; ++block) {
      if (writable_.has(block)) counters_.writableBlocks += -1;
      writable_.remove(block);
    }
  }
  return end;
}

std::optional<GuestPages::Tick> GuestPages::nextDue() const {
  std::optional<Tick> soonest;
  for (BlockNumber block = writable_.next(0); block != BlockSet::kNone; block = writable_.next(block + 1)) {
    const Block& state = blocks_[block];
    if (state.rewrites == kCoolingTicks.size()) continue;
    if (!soonest || ticksBetween(*soonest, state.due) < 0) soonest = state.due;
  }
  return soonest;
}

bool GuestPages::protectAll() {
  if (everDiscarded_ && !confirmRefills()) return false;
  for (BlockNumber next = 0; next != BlockSet::kNone;) next = protectSlice(next, std::nullopt);
  return writable_.next(0) == BlockSet::kNone;
}

// A remote read of an absent page would wait for a fault thread, so none may pass for present.
bool GuestPages::confirmRefills() {
  static constexpr std::array<std::byte, kPageBytes> kZeros{};
  for (BlockNumber block = dirty_.next(0); block != BlockSet::kNone; block = dirty_.next(block + 1)) {
    Block& state = blocks_[block];
    for (PageNumber page = firstPageOf(block); (state.present & state.discarded) != 0; ++page) {
      if (!isPresent(page) || !wasDiscarded(page)) continue;
      const Result result = userfault_.copy(layout_.addressesOf({page, 1}), kZeros.data(), true).result;
      if (result != Result::Done && result != Result::Present) return false;
      state.discarded &= ~bitOf(page);
    }
  }
  return true;
}

std::vector<FrozenMemory::Contents> GuestPages::dirtyContents() const {
  std::vector<FrozenMemory::Contents> contents(blockCount_);
  for (BlockNumber block = dirty_.next(0); block != BlockSet::kNone; block = dirty_.next(block + 1)) {
    const Block& state = blocks_[block];
    contents[block] = state.isFree ? FrozenMemory::Contents{.zeros = kWholeBlock}
                                   : FrozenMemory::Contents{state.present, state.discarded, state.mapped};
  }
  return contents;
}

BlockSet GuestPages::written() const {
  BlockSet written(blockCount_);
  for (BlockNumber block = dirty_.next(0); block != BlockSet::kNone; block = dirty_.next(block + 1)) {
    if (blocks_[block].present != 0 && !blocks_[block].isFree) written.add(block);
  }
  return written;
}

void GuestPages::startNextCapture() {
  dirty_.clear();
  counters_.dirtyBlocks.set(0);
  counters_.captures += 1;
}

}  // namespace vmfork
