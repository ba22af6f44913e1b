#pragma once

#include <atomic>

#include "testing/probe/machine.hpp"

namespace vmfork::probe {

// Sweeps a range, each vCPU on its own slice. The first lap fills a page and each later lap adds to it.
// A wrong page therefore stays wrong, however long the writer runs on before it is verified.
// All zeros is a writer that never ran. Methods without a `cpu` are for the first vCPU.
class Writer {
 public:
  // With a disk, the first vCPU also sweeps this many pages at its start: one for each that it writes in
  // memory.
  static constexpr uint64_t kDiskPages = 16;

  Activity step(Machine& machine, uint32_t cpu);

  // Asks the other vCPUs to stand still, and tells whether they do yet.
  bool hold(Machine& machine);
  void release(Machine& machine);

  // These need the writer held.
  void start(const Machine& machine, uint64_t offset, uint64_t pages, uint32_t diskPlusOne);
  void stop() { running_ = false; }
  uint64_t writes() const;
  uint64_t takeLongestGap();
  bool isPageRight(const Machine& machine, uint64_t page) const;
  bool isDiskRight(Machine& machine) const;

  uint64_t pages() const { return pages_; }

  // Bracket the first vCPU's other work, which is no stall.
  void closeGap(const Machine& machine);
  void openGap(const Machine& machine) { slices_[0].gapStart = machine.nanoseconds(); }

 private:
  struct alignas(64) Slice {
    uint64_t firstPage = 0;
    uint64_t pages = 0;
    uint64_t writes = 0;
    uint64_t gapStart = 0;
    uint64_t longestGap = 0;
    std::atomic<uint32_t> seenOrder;

    void noteGap(uint64_t now);
  };

  Activity writePage(Machine& machine, Slice& slice) const;
  void writeDiskPage(Machine& machine, uint64_t writes) const;
  void giveOrder(Machine& machine);

  uint64_t offset_ = 0;
  uint64_t pages_ = 0;
  uint32_t seed_ = 0;
  uint32_t diskPlusOne_ = 0;
  bool running_ = false;
  std::atomic<uint32_t> order_;  // odd while the other vCPUs should write
  Slice slices_[kMaxCpus]{};
};

}  // namespace vmfork::probe
