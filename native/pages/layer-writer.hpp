#pragma once

#include <sys/uio.h>

#include "pages/layer.hpp"

namespace vmfork {

// Makes a layer of a file that holds its pages, by giving the index a new id and appending it.
LayerPtr finishLayer(std::shared_ptr<const File> file, LayerIndex index);

// Writes one layer, in ascending page order, on one thread.
class LayerWriter {
 public:
  // At most `maxSlots` pages may be added.
  LayerWriter(File file, uint32_t imagePages, uint32_t maxSlots);

  Slot nextSlot() const { return nextSlot_; }
  void addZeros(PageNumber page) { extendRuns(runs_, page, kZeroSlot); }
  // `bytes` must stay as they are until the next flush.
  void addPage(PageNumber page, const std::byte* bytes, uint32_t checksum);
  void flush();
  LayerPtr finish();

  // Any thread may read slots that it knows to be flushed.
  void readFlushed(Slot first, uint32_t count, std::byte* out) const {
    readSlots(*file_, checksums_, first, count, out);
  }

 private:
  const std::shared_ptr<const File> file_;
  const uint32_t imagePages_;
  std::vector<uint32_t> checksums_;  // never resized, for the sake of those readers
  std::vector<LayerRun> runs_;
  std::vector<iovec> unwritten_;
  Slot flushedSlots_ = 0;
  Slot nextSlot_ = 0;
};

}  // namespace vmfork
