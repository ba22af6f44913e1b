#include "pages/image-files.hpp"

namespace vmfork {
namespace {

class MapSource : public PageSource {
 public:
  MapSource(PageMapPtr map, bool everyPage) : map_(std::move(map)), everyPage_(everyPage) {}

  PageMask pagesIn(BlockNumber block) const override {
    const PageRange pages = PageRange::ofBlocks(block).within({0, map_->pages()});
    if (everyPage_) return pages.maskIn(block);
    if (map_->isLeafEmpty(pages.first)) return 0;
    PageMask held = 0;
    for (PageNumber page = pages.first; page < pages.end(); ++page) {
      if (map_->locate(page).layer != nullptr) held |= bitOf(page);
    }
    return held;
  }

  bool read(BlockNumber block, PageMask pages, PageBuffer out) override {
    forEachRun(block, pages, [&](PageRange run) { map_->read(run, out); });
    return true;
  }

 private:
  const PageMapPtr map_;
  const bool everyPage_;
};

template <typename Visit>
void forEachLeaf(PageRange range, const Cancelled& cancelled, Visit visit) {
  for (PageNumber page = range.first; page < range.end();) {
    if (cancelled) throw aborted();
    const PageNumber end = std::min(range.end(), (page / PageMap::kLeafPages + 1) * PageMap::kLeafPages);
    visit(PageRange{page, end - page});
    page = end;
  }
}

bool pageDiffers(const PageMap& a, const PageMap& b, PageNumber page) {
  const PagePlace inA = a.locate(page);
  const PagePlace inB = b.locate(page);
  if (inA == inB || (inA.isZeros() && inB.isZeros())) return false;
  if (!inB.isZeros() && !inA.mayMatch(inB.layer->checksumOf(inB.slot))) return true;
  std::array<std::byte, kPageBytes> bytesA;
  std::array<std::byte, kPageBytes> bytesB;
  a.read({page, 1}, {bytesA.data(), page});
  b.read({page, 1}, {bytesB.data(), page});
  return std::memcmp(bytesA.data(), bytesB.data(), kPageBytes) != 0;
}

}  // namespace

ImagePtr openImage(LayerCache& cache, const std::vector<std::string>& paths, bool ownOnly) {
  using Accept = LayerCache::Accept;
  std::vector<LayerPtr> layers;
  for (const std::string& path : paths) {
    const Accept foreign = layers.empty() ? Accept::AnyBase : Accept::AnyDiff;
    layers.push_back(cache.open(path, ownOnly ? Accept::OwnLayer : foreign));
  }
  return std::make_shared<Image>(PageMap(layers.at(0)->index().imagePages).with(layers));
}

std::shared_ptr<PageSource> sourceOf(PageMapPtr map, bool everyPage) {
  return std::make_shared<MapSource>(std::move(map), everyPage);
}

void writeFlat(const PageMap& map, PageRange range, const File& file, const Cancelled& cancelled) {
  std::vector<std::byte> bytes(bytesIn(PageMap::kLeafPages));
  forEachLeaf(range, cancelled, [&](PageRange leaf) {
    if (map.isLeafEmpty(leaf.first)) return;
    const PageBuffer buffer{bytes.data(), leaf.first};
    map.read(leaf, buffer);
    forEachRunWhere(
        leaf, [&](PageNumber page) { return !isZeroPage(buffer.at(page)); },
        [&](PageRange run) {
          file.writeAt(bytesIn(run.first),
                       std::span<const std::byte>(buffer.at(run.first), bytesIn(run.count)));
        });
  });
}

void checkPages(const PageMap& map, PageRange range, const Cancelled& cancelled) {
  std::vector<std::byte> bytes(bytesIn(PageMap::kLeafPages));
  forEachLeaf(range, cancelled, [&](PageRange leaf) {
    if (!map.isLeafEmpty(leaf.first)) map.read(leaf, {bytes.data(), leaf.first});
  });
}

std::vector<PageRange> differences(const PageMap& a, const PageMap& b, const Cancelled& cancelled) {
  std::vector<PageRange> changed;
  const auto add = [&](PageRange run) {
    if (changed.empty() || changed.back().end() != run.first) return changed.push_back(run);
    changed.back().count += run.count;
  };
  forEachLeaf({0, a.pages()}, cancelled, [&](PageRange leaf) {
    if (a.sharesLeaf(b, leaf.first)) return;
    forEachRunWhere(
        leaf, [&](PageNumber page) { return pageDiffers(a, b, page); }, add);
  });
  return changed;
}

}  // namespace vmfork
