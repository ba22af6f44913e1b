#include "disks/drive.hpp"

namespace vmfork::disks {
namespace {

constexpr uint64_t kLeafBytes = bytesIn(PageMap::kLeafPages);

PageRange pagesAround(uint64_t offset, size_t length) {
  const auto first = static_cast<PageNumber>(offset / kPageBytes);
  return {first, pagesFor(offset + length) - first};
}

}  // namespace

Drive::Drive(Options options, SealFlags& flags)
    : size_(options.size),
      directory_(std::move(options.directory)),
      isShared_(options.isShared),
      flag_(flags),
      below_(std::move(options.below)),
      taken_(below_) {
  if (options.mirror) mirror_.emplace(std::move(*options.mirror));
}

std::span<const std::byte> Drive::read(uint64_t offset, size_t length, std::vector<std::byte>& buffer) {
  if (offset >= size_) return {};
  length = std::min<uint64_t>(length, size_ - offset);
  const PageRange pages = pagesAround(offset, length);
  buffer.resize(std::max(buffer.size(), bytesIn(pages.count)));
  const std::lock_guard lock(mutex_);
  readPages(pages, {buffer.data(), pages.first});
  return std::span(buffer).subspan(offset % kPageBytes, length);
}

void Drive::readPages(PageRange range, PageBuffer out) const {
  mirror_ ? mirror_->read(range, out) : readThrough(top_.get(), *below_, range, out);
}

void Drive::write(uint64_t offset, std::span<const std::byte> bytes) {
  if (offset > size_ || bytes.size() > size_ - offset)
    throw systemError("write", "a drive, past its end", EFBIG);
  if (bytes.empty()) return;
  const std::lock_guard lock(mutex_);
  sealIfFlagged();
  for (uint64_t leaf = offset / kLeafBytes; mark_ != 0 && leaf * kLeafBytes < offset + bytes.size(); ++leaf) {
    leavesSinceMark_.insert(leaf);
  }
  if (!mirror_) return record(offset, bytes);
  mirror_->write(offset, bytes);
  try {
    record(offset, bytes);
  } catch (const Error&) {
    // The guest has its write, and the next capture copies the file again.
    mirror_->markAhead();
  }
}

void Drive::record(uint64_t offset, std::span<const std::byte> bytes) {
  const PageRange pages = pagesAround(offset, bytes.size());
  if (bytes.size() == bytesIn(pages.count)) return top().write(pages, bytes.data());
  // A guest may write single sectors.
  std::vector<std::byte> whole(bytesIn(pages.count));
  const PageBuffer buffer{whole.data(), pages.first};
  readPages({pages.first, 1}, buffer);
  if (pages.count > 1) readPages({pages.end() - 1, 1}, buffer);
  std::ranges::copy(bytes, whole.data() + offset % kPageBytes);
  top().write(pages, whole.data());
}

uint64_t Drive::seek(uint64_t offset, bool wantsData) {
  const std::lock_guard lock(mutex_);
  for (; offset < size_; offset = (offset / kLeafBytes + 1) * kLeafBytes) {
    if (isLeafEmpty(offset / kPageBytes) != wantsData) return offset;
  }
  return size_;
}

StackPtr Drive::take() {
  const std::lock_guard lock(mutex_);
  flag_.take();
  seal();
  isSealed_ = false;
  return std::exchange(taken_, below_) == below_ ? nullptr : below_;
}

bool Drive::wasWhole() {
  const std::lock_guard lock(mutex_);
  return wasWhole_;
}

void Drive::mark(uint64_t id) {
  const std::lock_guard lock(mutex_);
  mark_ = id;
  leavesSinceMark_.clear();
}

void Drive::discard(uint64_t mark, std::span<const PageRange> ranges) {
  const std::lock_guard lock(mutex_);
  if (mirror_ || mark != mark_) return;
  sealIfFlagged();
  for (const PageRange& given : ranges) {
    const PageRange range = given.within({0, pagesFor(size_)});
    for (PageNumber page = range.first; page < range.end(); ++page) {
      if (isLeafEmpty(page) || leavesSinceMark_.contains(page / PageMap::kLeafPages)) {
        page |= PageMap::kLeafPages - 1;
      } else if ((top_ && top_->has(page)) || !below_->isZeros(page)) {
        top().zero(page);
      }
    }
  }
}

bool Drive::isLeafEmpty(PageNumber page) const {
  return !mirror_ && below_->isLeafEmpty(page) && (!top_ || top_->isLeafEmpty(page));
}

bool Drive::restartIfBehind(StackPtr below) {
  const std::lock_guard lock(mutex_);
  if (!mirror_ || !mirror_->takeAhead()) return false;
  taken_ = below_ = std::move(below);
  top_.reset();
  return true;
}

void Drive::sealIfFlagged() {
  if (flag_.take()) seal();
}

void Drive::seal() {
  if (std::exchange(isSealed_, true)) return;
  wasWhole_ = !mirror_ || !mirror_->isAhead();
  if (!top_) return;
  below_ = std::make_shared<Stack>(std::move(top_), std::move(below_));
  top_.reset();
}

Top& Drive::top() {
  if (!top_) top_ = std::make_shared<Top>(directory_, pagesFor(size_));
  return *top_;
}

}  // namespace vmfork::disks
