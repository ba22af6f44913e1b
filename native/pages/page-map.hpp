#pragma once

#include "pages/layer.hpp"

namespace vmfork {

// Where one page of an image is.
struct PagePlace {
  const Layer* layer = nullptr;  // null where no layer has the page
  Slot slot = kZeroSlot;

  bool isZeros() const { return layer == nullptr || slot == kZeroSlot; }
  bool operator==(const PagePlace&) const = default;
  // Whether the page could have this checksum, which is known without reading it.
  bool mayMatch(std::optional<uint32_t> checksum) const {
    const auto own = isZeros() ? std::nullopt : layer->checksumOf(slot);
    return !own || !checksum || own == checksum;
  }
};

// A stack of layers merged into one immutable table, so that a lookup costs the same at any depth.
// Maps that derive from one another share the branches and leaves that they have in common.
class PageMap {
 public:
  struct Use {
    LayerPtr layer;
    uint32_t key = 0;
    uint32_t visiblePages = 0;  // pages that no higher layer hides, zeros included
    uint32_t neededPages = 0;   // those of them that are stored
  };

  static constexpr uint32_t kLeafPages = 256;

  // All zeros.
  explicit PageMap(uint32_t pages) : pages_(pages), branches_((pages + kBranchPages - 1) / kBranchPages) {}

  // This map with more layers on top, oldest first. Layers that end up wholly hidden are dropped.
  std::shared_ptr<const PageMap> with(std::span<const LayerPtr> layers) const;

  uint32_t pages() const { return pages_; }
  // Oldest first.
  const std::vector<Use>& layers() const { return uses_; }

  PagePlace locate(PageNumber page) const;
  void read(PageRange range, PageBuffer out) const;

  // Whether the leaf around `page` is in no layer, or is the very leaf of another map.
  bool isLeafEmpty(PageNumber page) const { return leafOf(page) == nullptr; }
  bool sharesLeaf(const PageMap& other, PageNumber page) const { return leafOf(page) == other.leafOf(page); }

 private:
  struct Entry {
    uint32_t key = 0;  // of a Use; 0 for none
    Slot slot = kZeroSlot;
  };
  using Leaf = std::array<Entry, kLeafPages>;
  // With leaves alone, each map of a large and empty disk would cost megabytes.
  static constexpr uint32_t kBranchLeaves = 256;
  static constexpr uint32_t kBranchPages = kBranchLeaves * kLeafPages;
  using Branch = std::array<std::shared_ptr<Leaf>, kBranchLeaves>;

  const Leaf* leafOf(PageNumber page) const {
    const Branch* branch = branches_[page / kBranchPages].get();
    return branch == nullptr ? nullptr : (*branch)[page / kLeafPages % kBranchLeaves].get();
  }
  Leaf& ownLeaf(PageNumber page, const PageMap& base);
  Entry entryOf(PageNumber page) const;
  size_t indexOfUse(uint32_t key) const;
  void push(const LayerPtr& layer, const PageMap& base);

  uint32_t pages_;
  std::vector<std::shared_ptr<Branch>> branches_;
  std::vector<Use> uses_;  // ascending by key
  uint32_t lastKey_ = 0;
};

using PageMapPtr = std::shared_ptr<const PageMap>;

}  // namespace vmfork
