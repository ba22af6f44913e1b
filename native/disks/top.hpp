#pragma once

#include <unordered_map>

#include "pages/page-map.hpp"

namespace vmfork::disks {

// What one guest has written to a drive since its last seal. Pages go into the file in the order of their
// first writes, with their checksums at hand, so an index is all that it needs to become a layer.
class Top {
 public:
  Top(const std::string& directory, uint32_t imagePages)
      : file_(std::make_shared<const File>(File::createUnnamed(directory))), imagePages_(imagePages) {}

  bool has(PageNumber page) const { return slotOf(page) != kAbsent; }
  bool isZeros(PageNumber page) const { return slotOf(page) == kZeroSlot; }
  bool isLeafEmpty(PageNumber page) const { return !leaves_.contains(page / PageMap::kLeafPages); }

  // For pages that it has.
  void read(PageRange range, PageBuffer out) const;
  void write(PageRange range, const std::byte* bytes);
  void zero(PageNumber page);

  // Nothing may be written afterwards, but it can still be read. After a failure it can be called again.
  LayerPtr finish() const;

 private:
  static constexpr Slot kAbsent = kZeroSlot - 1;
  using Leaf = std::array<Slot, PageMap::kLeafPages>;

  Slot slotOf(PageNumber page) const;
  Slot& entryOf(PageNumber page);
  // Writes as many of the pages as fit into consecutive slots, and returns how many.
  uint32_t writeSome(PageRange range, const std::byte* bytes);

  const std::shared_ptr<const File> file_;
  const uint32_t imagePages_;
  std::unordered_map<uint32_t, Leaf> leaves_;
  std::vector<uint32_t> checksums_;  // one for each slot
  std::vector<Slot> unused_;         // of pages that became zeros
};

}  // namespace vmfork::disks
