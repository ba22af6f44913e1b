#include "pages/partial-layer.hpp"

#include <algorithm>

#include "pages/checksum.hpp"

namespace vmfork {
namespace {

// Calls back with the position in the list, and the length, of each stretch of consecutive slots.
template <typename Visit>
void forEachStretch(std::span<const Slot> slots, Visit visit) {
  for (size_t start = 0, end = 1; start < slots.size(); start = end++) {
    while (end < slots.size() && slots[end] == slots[end - 1] + 1) ++end;
    visit(start, end - start);
  }
}

std::vector<bool> usedSlotsOf(const LayerIndex& index) {
  std::vector<bool> used(index.checksums.size());
  for (const LayerRun& run : index.runs) {
    if (!run.isZeros()) std::fill_n(used.begin() + run.firstSlot, run.pages.count, true);
  }
  return used;
}

}  // namespace

PresenceFetcher::PresenceFetcher(std::shared_ptr<const File> presence, uint32_t slots, Request request,
                                 std::function<void()> onUnused)
    : presence_(std::move(presence)),
      slots_(slots),
      request_(std::move(request)),
      onUnused_(std::move(onUnused)) {}

bool PresenceFetcher::has(Slot first, uint32_t count) const {
  std::array<std::byte, kPageBytes> marks;
  for (uint32_t done = 0; done < count && !isWhole_; done += marks.size()) {
    const auto some = std::span(marks).first(std::min<size_t>(marks.size(), count - done));
    if (!presence_->readAt(first + done, some) || std::ranges::count(some, std::byte{0}) > 0) return false;
  }
  if (count == slots_) isWhole_ = true;
  return true;
}

void fillSlots(const Layer& layer, std::span<const Slot> slots, std::span<const std::byte> pages) {
  const LayerIndex& index = layer.index();
  if (pages.size() != slots.size() * kPageBytes ||
      std::ranges::any_of(slots, [&](Slot slot) { return slot >= index.checksums.size(); })) {
    throw Error("LAYER_DAMAGED", "What came for the layer " + layer.id() + " does not fit it.");
  }
  std::vector<uint32_t> found(slots.size());
  checksumPages(pages.data(), found);
  std::vector<bool> used;
  for (size_t i = 0; i < slots.size(); ++i) {
    if (found[i] == index.checksums[slots[i]]) continue;
    // A slot that a drive has freed keeps its old checksum.
    if (used.empty()) used = usedSlotsOf(index);
    if (!used[slots[i]]) continue;
    throw Error("LAYER_DAMAGED", "The page at byte " + std::to_string(bytesIn(slots[i])) + " of the layer " +
                                     layer.id() + " fails its checksum.");
  }
  forEachStretch(slots, [&](size_t start, size_t count) {
    layer.file().writeAt(bytesIn(slots[start]), pages.subspan(start * kPageBytes, count * kPageBytes));
  });
}

void markPresent(const File& presence, std::span<const Slot> slots) {
  const std::vector marks(slots.size(), std::byte{1});
  forEachStretch(slots, [&](size_t start, size_t count) {
    presence.writeAt(slots[start], std::span(marks).first(count));
  });
}

}  // namespace vmfork
