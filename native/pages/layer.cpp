#include "pages/layer.hpp"

#include "os/error.hpp"
#include "pages/checksum.hpp"

namespace vmfork {
namespace {

std::string toHex(const LayerIndex::Id& id) {
  if (id == LayerIndex::Id{}) return "";
  std::string text;
  for (const uint8_t byte : id) text += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
  return text;
}

[[noreturn]] void reportDamage(const File& file, Slot slot, const char* what) {
  throw Error("LAYER_DAMAGED", file.name() + " is damaged: the page at byte " +
                                   std::to_string(bytesIn(slot)) + " " + what + ". Restore it from a copy.");
}

}  // namespace

void readSlots(const File& file, std::span<const uint32_t> checksums, Slot first, uint32_t count,
               std::byte* out) {
  if (!file.readAt(bytesIn(first), {out, bytesIn(count)})) reportDamage(file, first, "is cut off");
  if (checksums.empty()) return;
  std::array<uint32_t, kBlockPages> found{};
  for (uint32_t done = 0; done < count; done += kBlockPages) {
    const auto batch = std::span(found).first(std::min(kBlockPages, count - done));
    checksumPages(out + bytesIn(done), batch);
    for (uint32_t i = 0; i < batch.size(); ++i) {
      if (batch[i] != checksums[first + done + i]) reportDamage(file, first + done + i, "fails its checksum");
    }
  }
}

Layer::Layer(std::shared_ptr<const File> file, LayerIndex index, std::shared_ptr<LayerFetcher> fetcher)
    : file_(std::move(file)), index_(std::move(index)), fetcher_(std::move(fetcher)), id_(toHex(index_.id)) {
  for (const LayerRun& run : index_.runs) storedPages_ += run.isZeros() ? 0 : run.pages.count;
}

std::optional<uint32_t> Layer::checksumOf(Slot slot) const {
  return index_.checksums.empty() ? std::nullopt : std::optional(index_.checksums[slot]);
}

void Layer::read(Slot first, uint32_t count, std::byte* out) const {
  if (!isHere(first, count)) throw NotFetched(fetcher_, first, count);
  readSlots(*file_, index_.checksums, first, count, out);
}

std::vector<PageRange> Layer::findDamage() const {
  std::vector<std::byte> buffer(kBlockBytes);
  std::vector<PageRange> damaged;
  for (const LayerRun& run : index_.runs) {
    const auto isDamaged = [&](PageRange pages) {
      try {
        read(run.slotOf(pages.first), pages.count, buffer.data());
        return false;
      } catch (const NotFetched&) {
        throw;
      } catch (const Error&) {
        return true;
      }
    };
    for (BlockNumber block = run.pages.firstBlock(); !run.isZeros() && block < run.pages.endBlock();
         ++block) {
      const PageRange pages = run.pages.within(PageRange::ofBlocks(block));
      if (!isDamaged(pages)) continue;
      forEachRunWhere(
          pages,
          [&](PageNumber page) {
            return isDamaged({page, 1});
          },
          [&](PageRange bad) { damaged.push_back(bad); });
    }
  }
  return damaged;
}

LayerPtr LayerCache::open(const std::string& path, Accept accept) {
  if (struct stat status{}; ::stat(path.c_str(), &status) == 0) {
    if (LayerPtr layer = find(status)) return layer;
  }
  auto file = std::make_shared<const File>(File::openForReading(path));
  if (accept != Accept::OwnLayer && !isOwnLayerSize(file->status().st_size)) {
    return std::make_shared<const Layer>(file, scanExtents(*file, accept == Accept::AnyDiff));
  }
  return open(std::move(file));
}

LayerPtr LayerCache::open(std::shared_ptr<const File> file) {
  const struct stat status = file->status();
  if (LayerPtr layer = find(status)) return layer;
  LayerIndex index = readIndex(*file, status.st_size);
  auto layer = std::make_shared<const Layer>(std::move(file), std::move(index));
  remember(layer);
  return layer;
}

LayerPtr LayerCache::find(const struct stat& status) {
  const std::lock_guard lock(mutex_);
  const auto found = layers_.find(keyOf(status));
  return found == layers_.end() ? nullptr : found->second.lock();
}

void LayerCache::remember(const LayerPtr& layer) {
  const Key key = keyOf(layer->file().status());
  const std::lock_guard lock(mutex_);
  if (layers_.size() >= sweepAt_) {
    std::erase_if(layers_, [](const auto& entry) { return entry.second.expired(); });
    sweepAt_ = 2 * layers_.size() + 16;
  }
  layers_[key] = layer;
}

LayerCache::Key LayerCache::keyOf(const struct stat& status) {
  return {status.st_dev, status.st_ino, status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

}  // namespace vmfork
