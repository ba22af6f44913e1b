#pragma once

#include <linux/fuse.h>

#include "disks/control.hpp"

namespace vmfork::disks {

// Answers the kernel's requests, for one thread. The file system is one directory, in which each drive is a
// file named by its number.
class FuseSession {
 public:
  FuseSession(int device, const Control& control) : device_(device), control_(control) {}

  // Returns false if the device, which does not block, has no request.
  bool receive();
  // A request for a page that is not here yet is answered later, by another session, and holds up no thread.
  void answer();

 private:
  using Bytes = std::span<const std::byte>;

  template <typename Body>
  Body body() const;
  template <typename Reply>
  Bytes reply(const Reply& value);
  void park(const NotFetched& absent) const;
  Bytes perform(const fuse_in_header& header);
  Bytes transfer(const fuse_in_header& header);
  fuse_attr attributesOf(uint64_t node) const;

  static constexpr uint32_t kMaxWriteBytes = 1 << 20;

  const int device_;
  const Control& control_;
  std::vector<std::byte> request_ = std::vector<std::byte>(kMaxWriteBytes + kPageBytes);
  size_t requestBytes_ = 0;
  // Of the fetch that this request has waited for.
  Outcome::Failure failure_;
  std::vector<std::byte> reply_ = std::vector<std::byte>(kPageBytes);
};

}  // namespace vmfork::disks
