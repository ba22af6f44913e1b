#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "pages/layer-fetcher.hpp"

namespace vmfork {

// Reads slots with pread, and checks them where `checksums` has one for each slot of the file.
void readSlots(const File& file, std::span<const uint32_t> checksums, Slot first, uint32_t count,
               std::byte* out);

// An immutable set of pages in one file: ours, or a Full or Diff file of Firecracker's.
class Layer {
 public:
  // With a fetcher, the file is a partial copy of one that lies elsewhere.
  Layer(std::shared_ptr<const File> file, LayerIndex index, std::shared_ptr<LayerFetcher> fetcher = {});
  // The same file and index, behind another fetcher.
  Layer(const Layer& other, std::shared_ptr<LayerFetcher> fetcher)
      : Layer(other.file_, other.index_, std::move(fetcher)) {}

  const File& file() const { return *file_; }
  const std::shared_ptr<LayerFetcher>& fetcher() const { return fetcher_; }
  // Those that a drive has freed count too. A file of Firecracker's has none.
  uint32_t slots() const { return index_.checksums.size(); }
  const LayerIndex& index() const { return index_; }
  // Empty for a file of Firecracker's.
  const std::string& id() const { return id_; }
  uint32_t storedPages() const { return storedPages_; }
  // A layer without a name is freed with its last user.
  bool hasName() const { return file_->status().st_nlink > 0; }

  std::optional<uint32_t> checksumOf(Slot slot) const;
  bool isHere(Slot first, uint32_t count) const { return !fetcher_ || fetcher_->has(first, count); }
  bool isHere() const { return isHere(0, slots()); }
  // Throws NotFetched for slots that are not here yet. It never starts a download, nor waits for one.
  void read(Slot first, uint32_t count, std::byte* out) const;
  // Reads every page, and returns those that cannot be read or fail their checksum.
  std::vector<PageRange> findDamage() const;

 private:
  std::shared_ptr<const File> file_;
  LayerIndex index_;
  std::shared_ptr<LayerFetcher> fetcher_;
  std::string id_;
  uint32_t storedPages_ = 0;
};

using LayerPtr = std::shared_ptr<const Layer>;

// Opens layers, and shares those that are already open among the images that use them.
class LayerCache {
 public:
  enum class Accept { OwnLayer, AnyBase, AnyDiff };

  LayerPtr open(const std::string& path, Accept accept);
  // For a layer of ours that another process has sent.
  LayerPtr open(std::shared_ptr<const File> file);
  void remember(const LayerPtr& layer);

 private:
  // The size and time are in the key so that a file that was damaged or repaired is read afresh.
  using Key = std::tuple<dev_t, ino_t, off_t, time_t, long>;
  static Key keyOf(const struct stat& status);
  LayerPtr find(const struct stat& status);

  std::mutex mutex_;
  std::map<Key, std::weak_ptr<const Layer>> layers_;
  size_t sweepAt_ = 0;
};

}  // namespace vmfork
