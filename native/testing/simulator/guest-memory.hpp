#pragma once

#include <atomic>
#include <deque>
#include <string>
#include <vector>

#include "os/descriptor.hpp"
#include "os/mapping.hpp"
#include "testing/simulator/release.hpp"

namespace vmfork::simulator {

// Where a VM's memory comes from.
struct MemorySource {
  enum class Kind : uint8_t { Fresh, File, Uffd };

  Kind kind = Kind::Fresh;
  std::string path = {};
};

// A guest's memory, mapped as Firecracker maps it. Offsets are those of the memory file.
// Never pass a pointer into it to a system call: an unprivileged userfaultfd serves only user code.
class GuestMemory {
 public:
  struct Options {
    uint64_t bytes;
    bool tracksDirtyPages;
    bool hasBalloon;
    MemorySource source;
  };

  GuestMemory(const Options& options, const Release& release);

  uint64_t bytes() const { return bytes_; }
  bool tracksDirtyPages() const { return !dirty_.empty(); }

  // Both pointers are valid up to the end of their page.
  const std::byte* readable(uint64_t offset) const { return addressOf(offset); }
  std::byte* writable(uint64_t offset);
  // The range must lie in one region. It marks nothing dirty.
  void discard(uint64_t offset, uint64_t bytes);

  // Firecracker does this before it exits. Nothing may touch the memory afterwards.
  void unmap() const;

  // One entry a page, whose lowest bit says whether a Diff holds it: if dirty, or without tracking if
  // resident.
  std::vector<unsigned char> pagesOfDiff() const;
  void forgetDirtyPages();

 private:
  struct Region {
    Region(uint64_t offset, uint64_t bytes, int fd);

    uint64_t offset;
    uint64_t bytes;
    Mapping mapping;
  };

  std::byte* addressOf(uint64_t offset) const;
  void handOver(const Options& options, const Release& release);

  uint64_t bytes_;
  bool discardsByRemapping_;
  std::deque<Region> regions_;
  std::vector<std::atomic<uint64_t>> dirty_;
  Descriptor userfaultfd_;
  Descriptor handshake_;
};

}  // namespace vmfork::simulator
