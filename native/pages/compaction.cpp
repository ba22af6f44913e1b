#include "pages/compaction.hpp"

#include "pages/checksum.hpp"

namespace vmfork {
namespace {

constexpr size_t kMaxLayers = 16;
constexpr uint32_t kMinHiddenPages = 256;

}  // namespace

std::vector<size_t> worthMerging(std::span<const LayerSizes> layers) {
  std::multimap<uint64_t, size_t> bySize;
  for (size_t i = 0; i < layers.size(); ++i) bySize.emplace(layers[i].neededPages, i);
  std::vector<size_t> chosen;
  uint64_t chosenPages = 0;
  for (const auto& [pages, index] : bySize) {
    const bool isSmall = chosen.size() < kMaxLayers / 2 || pages <= chosenPages / 2;
    const bool isMostlyHidden = layers[index].storedPages >= 2 * pages + kMinHiddenPages;
    if (isMostlyHidden || (layers.size() > kMaxLayers && isSmall)) {
      chosen.push_back(index);
      chosenPages += pages;
    }
  }
  return chosen;
}

std::vector<LayerPtr> unnamedWorthMerging(const PageMap& map) {
  std::vector<LayerPtr> unnamed;
  std::vector<LayerSizes> sizes;
  for (const PageMap::Use& use : map.layers()) {
    if (use.layer->hasName() || !use.layer->isHere()) continue;
    unnamed.push_back(use.layer);
    sizes.push_back({use.layer->storedPages(), use.neededPages});
  }
  std::vector<LayerPtr> chosen;
  for (const size_t index : worthMerging(sizes)) chosen.push_back(unnamed[index]);
  return chosen;
}

void LayerMerge::start(const PageMapPtr& map) {
  map_ = map;
  std::erase_if(layers_, [](const LayerPtr& layer) { return !layer->isHere(); });
  std::sort(layers_.begin(), layers_.end());
  uint32_t pages = 0;
  for (const PageMap::Use& use : map->layers()) pages += isMerged({use.layer.get()}) ? use.neededPages : 0;
  buffer_ = std::make_unique<Mapping>(bytesIn(PageMap::kLeafPages));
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

  const PageBuffer buffer{buffer_->data(), nextPage_};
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
