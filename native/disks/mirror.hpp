#pragma once

#include <utility>

#include "pages/disk-files.hpp"

namespace vmfork::disks {

// The user's own file behind a drive. The guest reads and writes it, and the drive's stack only follows.
class Mirror {
 public:
  explicit Mirror(File file) : file_(std::move(file)), modified_(modified()) {}

  void read(PageRange range, PageBuffer out) const { readPages(file_, range, out); }

  void write(uint64_t offset, std::span<const std::byte> bytes) {
    // It stays set if the write fails halfway.
    const bool wasAhead = std::exchange(isAhead_, true) || modified() != modified_;
    file_.writeAt(offset, bytes);
    modified_ = modified();
    isAhead_ = wasAhead;
  }

  void markAhead() { isAhead_ = true; }
  bool isAhead() const { return isAhead_; }
  // Whether the file has changes that the stack lacks, such as another program's. They then count as known.
  bool takeAhead() {
    const Time now = modified();
    const bool wasModified = std::exchange(modified_, now) != now;
    return std::exchange(isAhead_, false) || wasModified;
  }

 private:
  using Time = std::pair<time_t, long>;

  Time modified() const {
    const timespec time = file_.status().st_mtim;
    return {time.tv_sec, time.tv_nsec};
  }

  const File file_;
  Time modified_;
  bool isAhead_ = false;
};

}  // namespace vmfork::disks
