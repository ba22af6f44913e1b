#include "probe/writer.hpp"

#include "probe/pattern.hpp"

namespace vmfork::probe {
namespace {

bool meansWrite(uint32_t order) {
  return order % 2 == 1;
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
  ++slice.writes;
  slice.noteGap(machine.nanoseconds());
  return Activity::Busy;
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

void Writer::start(const Machine& machine, uint64_t offset, uint64_t pages) {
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
    const uint64_t laps = slice.writes / slice.pages + (index < slice.writes % slice.pages ? 1 : 0);
    const uint64_t offset = offset_ + page * kPageBytes;
    const uint32_t added = static_cast<uint32_t>(laps - 1) * kGolden;
    return laps == 0 || isFilledPagePlus(machine.readable(offset), offset, seed_, added);
  }
  return false;
}

void Writer::closeGap(const Machine& machine) {
  if (running_) slices_[0].noteGap(machine.nanoseconds());
}

void Writer::Slice::noteGap(uint64_t now) {
  if (now > gapStart + longestGap) longestGap = now - gapStart;
  gapStart = now;
}

}  // namespace vmfork::probe
