#include "pages/pending-layer.hpp"

#include <utility>

#include "pages/checksum.hpp"

namespace vmfork {
namespace {

// Small enough to stay in the CPU's cache between the read, the checksum and the write.
constexpr uint32_t kBatchBlocks = 16;
// A drain that has just woken may be on a guest's CPU, so its first 16 MiB go in shorter steps.
constexpr uint32_t kFirstBatchBlocks = 4;
constexpr uint32_t kFirstSlots = 4096;

// Storing a page again costs less than a download would.
bool holdsSameBytes(PagePlace place, const std::byte* page, uint32_t checksum) {
  if (place.isZeros() || !place.mayMatch(checksum) || !place.layer->isHere(place.slot, 1)) return false;
  std::array<std::byte, kPageBytes> old;
  place.layer->read(place.slot, 1, old.data());
  return std::memcmp(old.data(), page, kPageBytes) == 0;
}

}  // namespace

LayerTarget LayerTarget::named(const std::string& path) {
  LayerTarget target;
  target.directory_ = directoryOf(path);
  target.file_ = File::create(path);
  target.path_ = path;
  return target;
}

LayerTarget LayerTarget::unnamed(std::string directory) {
  LayerTarget target;
  target.directory_ = std::move(directory);
  return target;
}

LayerTarget::LayerTarget(LayerTarget&& other) noexcept
    : directory_(std::move(other.directory_)),
      path_(std::exchange(other.path_, {})),
      file_(std::move(other.file_)) {}

File LayerTarget::open() {
  return file_ ? std::move(*file_) : File::createUnnamed(directory_);
}

void LayerTarget::discard() {
  if (!path_.empty()) ::unlink(path_.c_str());
  path_.clear();
}

PendingLayer::PendingLayer(std::shared_ptr<PageSource> source, uint32_t imagePages, LayerTarget target)
    : source_(std::move(source)), imagePages_(imagePages), target_(std::move(target)) {}

PageMask PendingLayer::read(BlockNumber block, PageMask wanted, PageBuffer out) const {
  const PageMask pages = wanted & source_->pagesIn(block);
  if (pages == 0) return 0;
  while (block >= savedBefore_) {
    if (source_->read(block, pages, out)) return pages;
  }
  return readSaved(block, pages, out);
}

PageMask PendingLayer::readSaved(BlockNumber block, PageMask wanted, PageBuffer out) const {
  const SavedBlock saved = saved_[block];
  forEachRun(block, wanted & saved.zeros, [&](PageRange run) { out.zero(run); });
  forEachRun(block, wanted & saved.stored, [&](PageRange run) {
    const unsigned earlier = saved.stored & (bitOf(run.first) - 1U);
    writer_->readFlushed(saved.firstSlot + std::popcount(earlier), run.count, out.at(run.first));
  });
  return wanted & (saved.zeros | saved.stored);
}

void PendingLayer::start() {
  saved_.resize(blocksFor(imagePages_));
  uint32_t pages = 0;
  for (BlockNumber block = 0; block < saved_.size(); ++block) {
    if (const PageMask mask = source_->pagesIn(block); mask != 0) pages += std::popcount(mask);
  }
  buffer_ = std::make_unique<Mapping>(kBatchBlocks * kBlockBytes);
  writer_ = std::make_unique<LayerWriter>(target_.open(), imagePages_, pages);
}

LayerPtr PendingLayer::drainSome(const PageMap& below) {
  if (!writer_) start();
  BlockNumber block = savedBefore_;
  std::vector<BlockRequest> batch;
  const uint32_t batchBlocks = writer_->nextSlot() < kFirstSlots ? kFirstBatchBlocks : kBatchBlocks;
  for (; block < saved_.size() && batch.size() < batchBlocks; ++block) {
    const PageMask pages = source_->pagesIn(block);
    if (pages != 0)
      batch.push_back({block, pages, {buffer_->data() + batch.size() * kBlockBytes, firstPageOf(block)}});
  }
  source_->readAll(batch);
  for (const BlockRequest& request : batch) save(request, below);
  writer_->flush();
  savedBefore_ = block;
  source_->releaseBefore(block);
  if (block < saved_.size()) return nullptr;

  LayerPtr layer = writer_->finish();
  target_.complete();
  return layer;
}

void PendingLayer::save(const BlockRequest& request, const PageMap& below) {
  const PageBuffer buffer = request.out;
  SavedBlock& saved = saved_[request.block];
  saved.firstSlot = writer_->nextSlot();
  forEachRun(request.block, request.pages, [&](PageRange run) {
    std::array<uint32_t, kBlockPages> checksums{};
    checksumPages(buffer.at(run.first), std::span(checksums).first(run.count));
    for (PageNumber page = run.first; page < run.end(); ++page) {
      const PagePlace old = below.locate(page);
      const uint32_t checksum = checksums[page - run.first];
      if (isZeroPage(buffer.at(page))) {
        if (old.isZeros()) continue;
        writer_->addZeros(page);
        saved.zeros |= bitOf(page);
      } else if (!holdsSameBytes(old, buffer.at(page), checksum)) {
        writer_->addPage(page, buffer.at(page), checksum);
        saved.stored |= bitOf(page);
      }
    }
  });
}

}  // namespace vmfork
