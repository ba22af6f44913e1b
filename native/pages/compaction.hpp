#pragma once

#include <functional>

#include "pages/layer-writer.hpp"
#include "pages/page-map.hpp"

namespace vmfork {

using LayerFilter = std::function<bool(const Layer&)>;

// Chooses among the layers that `mayMerge` allows: those that are mostly hidden, and the smallest when
// there are many. Each page is thus copied a logarithmic number of times, however long the chain.
std::vector<LayerPtr> layersWorthMerging(const PageMap& map, const LayerFilter& mayMerge);

// Copies the pages that an image still shows of some layers into one new, unnamed layer.
class LayerMerge {
 public:
  LayerMerge(std::vector<LayerPtr> layers, std::string directory)
      : layers_(std::move(layers)), directory_(std::move(directory)) {}

  // Returns the new layer after the last step. It goes on top of the image's others.
  LayerPtr copySome(const PageMapPtr& map);

 private:
  void start(const PageMapPtr& map);
  bool isMerged(PagePlace place) const;

  std::vector<LayerPtr> layers_;
  std::string directory_;
  PageMapPtr map_;
  std::unique_ptr<LayerWriter> writer_;
  std::vector<std::byte> buffer_;
  PageNumber nextPage_ = 0;
};

}  // namespace vmfork
