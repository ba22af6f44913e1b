#include "pages/layer-writer.hpp"

#include <sys/random.h>

#include "os/error.hpp"

namespace vmfork {
namespace {

// ext4 takes a write of this many pages sooner into blocks that it has allocated in one go.
constexpr uint32_t kAllocatedSlots = 128;

}  // namespace

LayerPtr finishLayer(std::shared_ptr<const File> file, LayerIndex index) {
  check(retryInterrupted([&] { return ::getrandom(index.id.data(), index.id.size(), 0); }), "getrandom");
  file->writeAt(bytesIn(index.checksums.size()), encodeIndex(index));
  return std::make_shared<const Layer>(std::move(file), std::move(index));
}

LayerWriter::LayerWriter(File file, uint32_t imagePages, uint32_t maxSlots)
    : file_(std::make_shared<const File>(std::move(file))), imagePages_(imagePages), checksums_(maxSlots) {}

void LayerWriter::addPage(PageNumber page, const std::byte* bytes, uint32_t checksum) {
  checksums_.at(nextSlot_) = checksum;
  extendRuns(runs_, page, nextSlot_++);
  appendPiece(unwritten_, bytes, kPageBytes);
}

void LayerWriter::flush() {
  const uint32_t slots = nextSlot_ - flushedSlots_;
  if (slots >= kAllocatedSlots) file_->allocate(bytesIn(flushedSlots_), bytesIn(slots));
  file_->writeAt(bytesIn(flushedSlots_), unwritten_);
  unwritten_.clear();
  flushedSlots_ = nextSlot_;
}

LayerPtr LayerWriter::finish() {
  flush();
  return finishLayer(
      file_, {{}, imagePages_, std::move(runs_), {checksums_.begin(), checksums_.begin() + nextSlot_}});
}

}  // namespace vmfork
