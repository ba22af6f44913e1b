#pragma once

#include <cstdint>

namespace vmfork::probe {

// Just enough of a virtio-mmio balloon driver to give pages back. It polls, and never deflates:
// Firecracker lets a guest use such pages again without asking.
class Balloon {
 public:
  // Starts the device if the kernel command line names one, and tells whether it does.
  bool attach(const char* commandLine);
  // Returns once the host has dropped the pages.
  void inflate(uint64_t address, uint64_t bytes) const;

 private:
  void start() const;
  volatile uint32_t& reg(uint64_t offset) const;

  uint64_t base_ = 0;
};

}  // namespace vmfork::probe
