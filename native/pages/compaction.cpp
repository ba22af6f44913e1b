#include "pages/compaction.hpp"

#include "pages/checksum.hpp"

namespace vmfork {
namespace {

constexpr size_t kMaxLayers = 16;
constexpr uint32_t kMinHiddenPages = 256;

bool isMostlyHidden(const PageMap::Use& use) {
  return use.layer->storedPages() >= 2 * use.visiblePages + kMinHiddenPages;
}

}  // namespace

std::vector<LayerPtr> layersWorthMerging(const PageMap& map, const LayerFilter& mayMerge) {
  std::multimap<uint32_t, const PageMap::Use*> bySize;
  for (const PageMap::Use& use : map.layers()) {
    if (mayMerge(*use.layer)) bySize.emplace(use.visiblePages, &use);
  }
  std::vector<LayerPtr> chosen;
  uint64_t chosenPages = 0;
  for (const auto& [pages, use] : bySize) {
    const bool isSmall = chosen.size() < kMaxLayers / 2 || pages <= chosenPages / 2;
    if (isMostlyHidden(*use) || (bySize.size() > kMaxLayers && isSmall)) {
      chosen.push_back(use->layer);
      chosenPages += pages;
    }
  }
  return chosen;
}

void LayerMerge::start(const PageMapPtr& map) {
  map_ = map;
  std::sort(layers_.begin(), layers_.end());
  uint32_t pages = 0;
  for (const PageMap::Use& use : map->layers()) pages += isMerged({use.layer.get()}) ? use.visiblePages : 0;
  buffer_.resize(bytesIn(PageMap::kLeafPages));
  writer_ = std::make_unique<LayerWriter>(File::createUnnamed(directory_), map->pages(), pages);
}

bool LayerMerge::isMerged(PagePlace place) const {
  const auto isBefore = [](const LayerPtr& layer, const Layer* wanted) { return layer.get() < wanted; };
  const auto found = std::lower_bound(layers_.begin(), layers_.end(), place.layer, isBefore);
  return found != layers_.end() && found->get() == place.layer;
}

LayerPtr LayerMerge::copySome(const PageMapPtr& map) {
  if (!map_) start(map);
  while (nextPage_ < map_->pages() && map_->isLeafEmpty(nextPage_)) nextPage_ += PageMap::kLeafPages;
  if (nextPage_ >= map_->pages()) return writer_->finish();

  const PageBuffer buffer{buffer_.data(), nextPage_};
  const auto copy = [&](PageRange run) {
    map_->read(run, buffer);
    for (PageNumber page = run.first; page < run.end(); ++page) {
      const PagePlace place = map_->locate(page);
      if (place.isZeros()) {
        writer_->addZeros(page);
      } else {
        const auto known = place.layer->checksumOf(place.slot);
        writer_->addPage(page, buffer.at(page), known ? *known : checksum({buffer.at(page), kPageBytes}));
      }
    }
  };
  const PageRange leaf = PageRange{nextPage_, PageMap::kLeafPages}.within({0, map_->pages()});
  forEachRunWhere(
      leaf, [&](PageNumber page) { return isMerged(map_->locate(page)); }, copy);
  writer_->flush();
  nextPage_ += PageMap::kLeafPages;
  return nullptr;
}

}  // namespace vmfork
