#include "pages/page-map.hpp"

#include "os/error.hpp"

namespace vmfork {

PageMapPtr PageMap::with(std::span<const LayerPtr> layers) const {
  auto result = std::make_shared<PageMap>(*this);
  for (const LayerPtr& layer : layers) {
    if (layer->index().imagePages != pages_) {
      throw Error("INVALID_FILE",
                  layer->file().name() + " is for " + std::to_string(bytesIn(layer->index().imagePages)) +
                      " bytes of memory, but the image has " + std::to_string(bytesIn(pages_)) +
                      ". Use the files of one VM, and copy them whole.");
    }
    result->push(layer, *this);
  }
  std::erase_if(result->uses_, [](const Use& use) { return use.visiblePages == 0; });
  return result;
}

void PageMap::push(const LayerPtr& layer, const PageMap& base) {
  Use added{layer, ++lastKey_, 0, 0};
  Use* hidden = nullptr;
  for (const LayerRun& run : layer->index().runs) {
    added.visiblePages += run.pages.count;
    added.neededPages += run.isZeros() ? 0 : run.pages.count;
    for (PageNumber page = run.pages.first; page < run.pages.end();) {
      Leaf& leaf = ownLeaf(page, base);
      const PageNumber end = std::min(run.pages.end(), (page / kLeafPages + 1) * kLeafPages);
      for (; page < end; ++page) {
        Entry& entry = leaf[page % kLeafPages];
        if (entry.key != 0) {
          if (hidden == nullptr || hidden->key != entry.key) hidden = &uses_[indexOfUse(entry.key)];
          --hidden->visiblePages;
          if (entry.slot != kZeroSlot) --hidden->neededPages;
        }
        entry = {added.key, run.slotOf(page)};
      }
    }
  }
  uses_.push_back(std::move(added));
}

PageMap::Leaf& PageMap::ownLeaf(PageNumber page, const PageMap& base) {
  std::shared_ptr<Branch>& branch = branches_[page / kBranchPages];
  if (branch == base.branches_[page / kBranchPages]) {
    branch = branch ? std::make_shared<Branch>(*branch) : std::make_shared<Branch>();
  }
  std::shared_ptr<Leaf>& leaf = (*branch)[page / kLeafPages % kBranchLeaves];
  if (leaf.get() == base.leafOf(page)) leaf = leaf ? std::make_shared<Leaf>(*leaf) : std::make_shared<Leaf>();
  return *leaf;
}

PageMap::Entry PageMap::entryOf(PageNumber page) const {
  const Leaf* leaf = leafOf(page);
  return leaf == nullptr ? Entry{} : (*leaf)[page % kLeafPages];
}

size_t PageMap::indexOfUse(uint32_t key) const {
  const auto isBefore = [](const Use& use, uint32_t wanted) { return use.key < wanted; };
  return std::lower_bound(uses_.begin(), uses_.end(), key, isBefore) - uses_.begin();
}

PagePlace PageMap::locate(PageNumber page) const {
  const Entry entry = entryOf(page);
  return {entry.key == 0 ? nullptr : uses_[indexOfUse(entry.key)].layer.get(), entry.slot};
}

void PageMap::read(PageRange range, PageBuffer out) const {
  for (PageNumber page = range.first; page < range.end();) {
    const Entry start = entryOf(page);
    if (start.slot == kZeroSlot) {
      out.zero({page++, 1});
      continue;
    }
    uint32_t count = 1;
    for (; page + count < range.end(); ++count) {
      const Entry next = entryOf(page + count);
      if (next.key != start.key || next.slot != start.slot + count) break;
    }
    uses_[indexOfUse(start.key)].layer->read(start.slot, count, out.at(page));
    page += count;
  }
}

}  // namespace vmfork
