#include "pages/layer-writer.hpp"

#include <sys/random.h>

#include "os/error.hpp"

namespace vmfork {

LayerWriter::LayerWriter(File file, uint32_t imagePages, uint32_t maxSlots)
    : file_(std::make_shared<const File>(std::move(file))), imagePages_(imagePages), checksums_(maxSlots) {}

void LayerWriter::addPage(PageNumber page, const std::byte* bytes, uint32_t checksum) {
  checksums_.at(nextSlot_) = checksum;
  extendRuns(page, nextSlot_++);
  appendPiece(unwritten_, bytes, kPageBytes);
}

void LayerWriter::extendRuns(PageNumber page, Slot slot) {
  if (!runs_.empty() && runs_.back().pages.end() == page && runs_.back().slotOf(page) == slot) {
    ++runs_.back().pages.count;
  } else {
    runs_.push_back({{page, 1}, slot});
  }
}

void LayerWriter::flush() {
  file_->writeAt(bytesIn(flushedSlots_), unwritten_);
  unwritten_.clear();
  flushedSlots_ = nextSlot_;
}

LayerPtr LayerWriter::finish() {
  flush();
  LayerIndex index{{}, imagePages_, std::move(runs_), {checksums_.begin(), checksums_.begin() + nextSlot_}};
  check(retryInterrupted([&] { return ::getrandom(index.id.data(), index.id.size(), 0); }), "getrandom");
  file_->writeAt(bytesIn(nextSlot_), encodeIndex(index));
  return std::make_shared<const Layer>(file_, std::move(index));
}

}  // namespace vmfork
