#pragma once

#include <linux/userfaultfd.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "os/descriptor.hpp"

namespace vmfork {

// An address in the process whose faults we serve.
using Address = uint64_t;

struct AddressRange {
  Address start = 0;
  uint64_t bytes = 0;
};

// Owns a userfaultfd, and names the outcomes of its ioctls.
class Userfault {
 public:
  enum class Result {
    Done,
    Present,   // the page was there already
    Changing,  // a discard is under way, and nothing works until its event has been read
    Gone,      // the process has exited, or unmapped the range
  };

  struct Copied {
    Result result;
    size_t bytes;
  };

  // For our own address space. Without the privilege for kernel faults, it serves user code only.
  static Userfault create();
  // Throws unless the descriptor is a userfaultfd.
  explicit Userfault(Descriptor descriptor);

  int fd() const { return fd_.get(); }

  // Each kind takes in those before it. The last is for a mapping of a file in memory.
  enum class Faults { Missing, Writes, Minor };
  // Returns false if the kernel cannot report those beyond missing pages.
  bool watch(AddressRange range, Faults faults) const;
  void unwatch(AddressRange range) const;

  // Never waits, so the result may be empty.
  std::span<const uffd_msg> readEvents(std::span<uffd_msg> buffer) const;
  // Wakes those who wait for the copied pages. `Done` with fewer bytes means: go on from there.
  Copied copy(AddressRange to, const std::byte* from, bool writeProtect) const;
  // The same for pages that the file behind a mapping holds, which are mapped and not copied.
  Copied map(AddressRange to, bool writeProtect) const;
  Result setProtection(AddressRange range, bool writeProtect, bool wakes = true) const;
  void wake(AddressRange range) const;

 private:
  Descriptor fd_;
};

}  // namespace vmfork
