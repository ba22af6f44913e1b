#pragma once

#include "testing/probe/guest/virtio.hpp"
#include "testing/probe/machine.hpp"

namespace vmfork::probe {

// It never deflates: Firecracker lets a guest use such pages again without asking.
class Balloon {
 public:
  bool attach(const char* commandLine);
  // Returns once the host has dropped the pages.
  void inflate(uint64_t address, uint64_t bytes);

 private:
  VirtioDevice device_;
  uint32_t pageNumbers_[kMaxDiscardBytes / kPageBytes]{};
};

class Disk {
 public:
  bool attach(const char* commandLine, uint32_t nth);
  uint64_t bytes() const;
  bool transfer(Transfer direction, uint64_t offset, uint32_t* words, uint32_t bytes, Wait wait);

 private:
  VirtioDevice device_;
};

}  // namespace vmfork::probe
