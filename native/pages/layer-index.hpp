#pragma once

#include <array>
#include <string>
#include <vector>

#include "os/file.hpp"
#include "pages/geometry.hpp"

namespace vmfork {

// A page's position in a layer's file, counted in pages.
using Slot = uint32_t;
// Stands in for the slot of pages that a layer sets to zeros, which take no room.
constexpr Slot kZeroSlot = UINT32_MAX;

struct LayerRun {
  PageRange pages;
  Slot firstSlot = 0;

  bool isZeros() const { return firstSlot == kZeroSlot; }
  Slot slotOf(PageNumber page) const { return isZeros() ? kZeroSlot : firstSlot + (page - pages.first); }
};

// What a layer holds, and where. docs/store-format.md describes its encoding.
struct LayerIndex {
  using Id = std::array<uint8_t, 16>;

  Id id{};
  uint32_t imagePages = 0;
  std::vector<LayerRun> runs;       // ascending and disjoint
  std::vector<uint32_t> checksums;  // one for each slot; Firecracker's files have none
};

// Firecracker's files are whole pages and ours never are, so no guest can make one pass for the other.
inline bool isOwnLayerSize(uint64_t fileBytes) {
  return fileBytes % kPageBytes != 0;
}

// Adds a page behind the others, to the last run if it continues that.
void extendRuns(std::vector<LayerRun>& runs, PageNumber page, Slot slot);

// The bytes that follow a layer's pages.
std::vector<std::byte> encodeIndex(const LayerIndex& index);
LayerIndex readIndex(const File& file, uint64_t fileBytes);

// Indexes a file of Firecracker's. In a Diff, holes mean "unchanged", so they must be exact.
LayerIndex scanExtents(const File& file, bool isDiff);

// Whether sparse files in a directory report exactly the pages that were written.
bool hasExactExtents(const std::string& directory);

}  // namespace vmfork
