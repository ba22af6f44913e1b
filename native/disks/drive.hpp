#pragma once

#include <unordered_set>

#include "disks/mirror.hpp"
#include "disks/seal-flags.hpp"
#include "disks/stack.hpp"

namespace vmfork::disks {

// One VM's writable disk: a stack under a private top, which is made at the first write. Any thread may use
// it.
class Drive {
 public:
  struct Options {
    uint64_t size = 0;
    StackPtr below;
    std::string directory;  // for its tops
    std::optional<File> mirror;
    // Read-only, and behind the page cache, so that any number of VMs can map it.
    bool isShared = false;
  };

  Drive(Options options, SealFlags& flags);

  uint64_t size() const { return size_; }
  bool isShared() const { return isShared_; }
  uint32_t flagOffset() const { return flag_.offset(); }

  // Gives the bytes, which are somewhere in `buffer`. There are fewer at the end of the disk.
  std::span<const std::byte> read(uint64_t offset, size_t length, std::vector<std::byte>& buffer);
  void write(uint64_t offset, std::span<const std::byte> bytes);
  // The first offset from this one that may hold data, or that surely holds none. It is the size if none
  // does.
  uint64_t seek(uint64_t offset, bool wantsData);

  // The disk as it was when its flag was set, or as it is now if it was not. Null if that is the last one
  // again.
  StackPtr take();
  // Whether the last seal had every write. A mirror goes on when its top has no room.
  bool wasWhole();
  // Starts to note where the guest writes, in place of any earlier mark. Mark 0 stops that.
  void mark(uint64_t id);
  // If that is still the mark, turns the pages into zeros, apart from those near a write since then.
  void discard(uint64_t mark, std::span<const PageRange> ranges);
  // If its mirror is ahead, it starts afresh over `below`, into which the caller then copies the file.
  bool restartIfBehind(StackPtr below);

 private:
  void readPages(PageRange range, PageBuffer out) const;
  bool isLeafEmpty(PageNumber page) const;
  void record(uint64_t offset, std::span<const std::byte> bytes);
  void sealIfFlagged();
  void seal();
  Top& top();

  const uint64_t size_;
  const std::string directory_;
  const bool isShared_;
  SealFlags::Flag flag_;
  std::mutex mutex_;
  std::optional<Mirror> mirror_;
  StackPtr below_;
  StackPtr taken_;  // the same as below_, except between a seal and its take
  std::shared_ptr<Top> top_;
  uint64_t mark_ = 0;
  std::unordered_set<uint32_t> leavesSinceMark_;
  bool isSealed_ = false;
  bool wasWhole_ = true;  // at the last seal
};

}  // namespace vmfork::disks
