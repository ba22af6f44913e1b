#pragma once

#include <atomic>

#include "os/mapping.hpp"
#include "pages/layer-writer.hpp"
#include "pages/page-map.hpp"
#include "pages/page-source.hpp"

namespace vmfork {

// Where a new layer goes: to a named file, or to an unnamed one in a directory.
class LayerTarget {
 public:
  // Creates the file at once, so that a bad path fails before anything depends on it.
  static LayerTarget named(const std::string& path);
  static LayerTarget unnamed(std::string directory);

  LayerTarget(LayerTarget&& other) noexcept;
  // Removes a named file that was not completed.
  ~LayerTarget() { discard(); }

  const std::string& directory() const { return directory_; }
  File open();
  void complete() { path_.clear(); }
  void discard();

 private:
  LayerTarget() = default;

  std::string directory_;
  std::string path_;
  std::optional<File> file_;
};

// A capture on its way from its source into a layer. Any thread may read it meanwhile, and none
// ever waits for the drain: a block is read from the source or, once saved, from the file.
class PendingLayer {
 public:
  PendingLayer(std::shared_ptr<PageSource> source, uint32_t imagePages, LayerTarget target);

  // Copies those of the `wanted` pages that this layer decides, and returns them.
  PageMask read(BlockNumber block, PageMask wanted, PageBuffer out) const;

  // Saves the next few blocks' pages that differ from `below`. Returns the layer after the last.
  LayerPtr drainSome(const PageMap& below);

  PageSource& source() const { return *source_; }
  LayerTarget& target() { return target_; }

 private:
  struct SavedBlock {
    Slot firstSlot = 0;
    PageMask stored = 0;
    PageMask zeros = 0;
  };

  void start();
  void save(const BlockRequest& request, const PageMap& below);
  PageMask readSaved(BlockNumber block, PageMask wanted, PageBuffer out) const;

  const std::shared_ptr<PageSource> source_;
  const uint32_t imagePages_;
  LayerTarget target_;
  std::unique_ptr<Mapping> buffer_;  // the heap would keep it for good
  // Readers look at these two only for blocks before savedBefore_.
  std::unique_ptr<LayerWriter> writer_;
  std::vector<SavedBlock> saved_;
  std::atomic<BlockNumber> savedBefore_ = 0;
};

}  // namespace vmfork
