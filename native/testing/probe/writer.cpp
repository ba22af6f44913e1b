#include "testing/probe/writer.hpp"

#include "testing/probe/pattern.hpp"

namespace vmfork::probe {
namespace {

bool meansWrite(uint32_t order) {
  return order % 2 == 1;
}

// How often the page at `index` has been written, after `writes` writes that sweep `pages` pages.
uint64_t lapsOver(uint64_t index, uint64_t writes, uint64_t pages) {
  return writes / pages + (index < writes % pages ? 1 : 0);
}

uint32_t addedIn(uint64_t laps) {
  return static_cast<uint32_t>(laps - 1) * kGolden;
}

}  // namespace

Activity Writer::step(Machine& machine, uint32_t cpu) {
  Slice& slice = slices_[cpu];
  const uint32_t order = order_;
  if (const uint32_t seen = slice.seenOrder; cpu != 0 && seen != order) {
    if (meansWrite(seen) && slice.pages > 0) slice.noteGap(machine.nanoseconds());
    slice.gapStart = machine.nanoseconds();
    slice.seenOrder = order;
    if (!meansWrite(order)) machine.wakeOtherCpus();
  }
  return meansWrite(order) ? writePage(machine, slice) : Activity::Idle;
}

Activity Writer::writePage(Machine& machine, Slice& slice) const {
  if (slice.pages == 0) return Activity::Idle;
  const uint64_t offset = offset_ + (slice.firstPage + slice.writes % slice.pages) * kPageBytes;
  if (slice.writes < slice.pages) {
    fillWords(machine.writable(offset), kPageBytes, offset, seed_);
  } else {
    addToPage(machine.writable(offset), kGolden);
  }
  if (diskPlusOne_ != 0 && &slice == slices_) writeDiskPage(machine, slice.writes);
  ++slice.writes;
  slice.noteGap(machine.nanoseconds());
  return Activity::Busy;
}

// A transfer that fails leaves a wrong page, which isDiskRight finds.
[[gnu::noinline]] void Writer::writeDiskPage(Machine& machine, uint64_t writes) const {
  const uint64_t offset = writes % kDiskPages * kPageBytes;
  uint32_t page[kPageBytes / 4];
  if (writes < kDiskPages) {
    fillWords(page, kPageBytes, offset, seed_);
  } else if (machine.transferPage(Transfer::FromDisk, diskPlusOne_ - 1, offset, page)) {
    addToPage(page, kGolden);
  } else {
    return;
  }
  machine.transferPage(Transfer::ToDisk, diskPlusOne_ - 1, offset, page);
}

bool Writer::hold(Machine& machine) {
  if (meansWrite(order_)) giveOrder(machine);
  for (uint32_t cpu = 1; cpu < machine.cpuCount(); ++cpu) {
    if (slices_[cpu].seenOrder != order_) return false;
  }
  return true;
}

void Writer::release(Machine& machine) {
  if (running_ && !meansWrite(order_)) giveOrder(machine);
}

void Writer::giveOrder(Machine& machine) {
  ++order_;
  machine.wakeOtherCpus();
}

void Writer::start(const Machine& machine, uint64_t offset, uint64_t pages, uint32_t diskPlusOne) {
  diskPlusOne_ = diskPlusOne;
  offset_ = offset;
  pages_ = pages;
  seed_ += kGolden;  // so that what an earlier run left behind does not pass
  running_ = true;
  const uint32_t cpus = machine.cpuCount();
  uint64_t firstPage = 0;
  for (uint32_t cpu = 0; cpu < cpus; ++cpu) {
    Slice& slice = slices_[cpu];
    slice.firstPage = firstPage;
    slice.pages = pages / cpus + (cpu < pages % cpus ? 1 : 0);
    slice.writes = 0;
    slice.longestGap = 0;
    firstPage += slice.pages;
  }
}

uint64_t Writer::writes() const {
  uint64_t total = 0;
  for (const Slice& slice : slices_) total += slice.writes;
  return total;
}

uint64_t Writer::takeLongestGap() {
  uint64_t longest = 0;
  for (Slice& slice : slices_) {
    if (slice.longestGap > longest) longest = slice.longestGap;
    slice.longestGap = 0;
  }
  return longest;
}

bool Writer::isPageRight(const Machine& machine, uint64_t page) const {
  for (const Slice& slice : slices_) {
    const uint64_t index = page - slice.firstPage;
    if (index >= slice.pages) continue;
    const uint64_t laps = lapsOver(index, slice.writes, slice.pages);
    const uint64_t offset = offset_ + page * kPageBytes;
    return laps == 0 || isFilledPagePlus(machine.readable(offset), offset, seed_, addedIn(laps));
  }
  return false;
}

bool Writer::isDiskRight(Machine& machine) const {
  const uint64_t writes = diskPlusOne_ == 0 ? 0 : slices_[0].writes;
  for (uint64_t index = 0; index < kDiskPages && index < writes; ++index) {
    const uint64_t offset = index * kPageBytes;
    uint32_t page[kPageBytes / 4];
    if (!machine.transferPage(Transfer::FromDisk, diskPlusOne_ - 1, offset, page)) return false;
    if (!isFilledPagePlus(page, offset, seed_, addedIn(lapsOver(index, writes, kDiskPages)))) return false;
  }
  return true;
}

void Writer::closeGap(const Machine& machine) {
  if (running_) slices_[0].noteGap(machine.nanoseconds());
}

void Writer::Slice::noteGap(uint64_t now) {
  if (now > gapStart + longestGap) longestGap = now - gapStart;
  gapStart = now;
}

}  // namespace vmfork::probe
