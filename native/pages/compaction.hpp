#pragma once

#include "os/mapping.hpp"
#include "pages/layer-writer.hpp"
#include "pages/page-map.hpp"

namespace vmfork {

struct LayerSizes {
  uint64_t storedPages = 0;
  uint64_t neededPages = 0;  // those of them that no higher layer hides
};

// Gives the indices of the layers that are mostly hidden, and of the smallest when there are many. Each page
// is thus copied a logarithmic number of times, however long the chain.
std::vector<size_t> worthMerging(std::span<const LayerSizes> layers);
// The same among the layers of a map that have no name, since the store decides for the others.
std::vector<LayerPtr> unnamedWorthMerging(const PageMap& map);

// Copies the pages that an image still shows of some layers into one new, unnamed layer. It leaves out
// layers that are not all here.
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
  std::unique_ptr<Mapping> buffer_;  // the heap would keep it for good
  PageNumber nextPage_ = 0;
};

}  // namespace vmfork
