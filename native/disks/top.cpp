#include "disks/top.hpp"

#include "pages/checksum.hpp"
#include "pages/layer-writer.hpp"

namespace vmfork::disks {

Slot Top::slotOf(PageNumber page) const {
  const auto leaf = leaves_.find(page / PageMap::kLeafPages);
  return leaf == leaves_.end() ? kAbsent : leaf->second[page % PageMap::kLeafPages];
}

Slot& Top::entryOf(PageNumber page) {
  const auto [leaf, isNew] = leaves_.try_emplace(page / PageMap::kLeafPages);
  if (isNew) leaf->second.fill(kAbsent);
  return leaf->second[page % PageMap::kLeafPages];
}

void Top::read(PageRange range, PageBuffer out) const {
  for (PageNumber page = range.first; page < range.end();) {
    const Slot first = slotOf(page);
    uint32_t count = 1;
    if (first == kZeroSlot) {
      out.zero({page, 1});
    } else {
      while (page + count < range.end() && slotOf(page + count) == first + count) ++count;
      readSlots(*file_, checksums_, first, count, out.at(page));
    }
    page += count;
  }
}

void Top::write(PageRange range, const std::byte* bytes) {
  for (PageNumber page = range.first; page < range.end();) {
    const auto at = [&](PageNumber each) { return bytes + bytesIn(each - range.first); };
    PageNumber end = page;
    while (end < range.end() && !isZeroPage(at(end))) ++end;
    while (page < end) page += writeSome({page, end - page}, at(page));
    if (page < range.end()) zero(page++);
  }
}

uint32_t Top::writeSome(PageRange range, const std::byte* bytes) {
  const Slot own = slotOf(range.first);
  const bool isNew = own >= kAbsent;
  const bool reuses = isNew && !unused_.empty();
  const Slot first = reuses ? unused_.back() : isNew ? checksums_.size() : own;
  const auto continues = [&](uint32_t count) {
    const Slot next = slotOf(range.first + count);
    return isNew ? next >= kAbsent : next == first + count;
  };
  uint32_t count = 1;
  while (!reuses && count < range.count && continues(count)) ++count;

  // A write that finds no room leaves every page as it was.
  file_->writeAt(bytesIn(first), std::span(bytes, bytesIn(count)));
  if (reuses) unused_.pop_back();
  checksums_.resize(std::max<size_t>(checksums_.size(), first + count));
  checksumPages(bytes, std::span(checksums_).subspan(first, count));
  for (uint32_t i = 0; isNew && i < count; ++i) entryOf(range.first + i) = first + i;
  return count;
}

void Top::zero(PageNumber page) {
  Slot& entry = entryOf(page);
  if (entry < kAbsent) unused_.push_back(entry);
  entry = kZeroSlot;
}

LayerPtr Top::finish() const {
  std::vector<uint32_t> numbers;
  numbers.reserve(leaves_.size());
  for (const auto& [number, leaf] : leaves_) numbers.push_back(number);
  std::ranges::sort(numbers);
  LayerIndex index{{}, imagePages_, {}, checksums_};
  for (const uint32_t number : numbers) {
    PageNumber page = number * PageMap::kLeafPages;
    for (const Slot slot : leaves_.at(number)) {
      if (slot != kAbsent) extendRuns(index.runs, page, slot);
      ++page;
    }
  }

  std::vector<Slot> unused = unused_;
  std::ranges::sort(unused);
  for (size_t start = 0, end = 1; start < unused.size(); start = end++) {
    while (end < unused.size() && unused[end] == unused[end - 1] + 1) ++end;
    file_->discard(bytesIn(unused[start]), bytesIn(end - start));
  }
  // A write that failed may have left a part of itself there.
  file_->resize(bytesIn(checksums_.size()));
  return finishLayer(file_, std::move(index));
}

}  // namespace vmfork::disks
