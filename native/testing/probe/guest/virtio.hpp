#pragma once

#include <cstdint>
#include <initializer_list>

namespace vmfork::probe {

// Polling is quicker. Halting leaves the CPU to other VMs, as Linux does.
enum class Wait : uint8_t { Poll, Halt };

// Just enough of a virtio-mmio driver for one request at a time on the first queue.
class VirtioDevice {
 public:
  struct Buffer {
    const volatile void* start;
    uint32_t bytes;
    bool isForDeviceToWrite;
  };

  // Starts the n-th device of that type on the kernel command line, and tells whether there is one.
  bool attach(const char* commandLine, uint32_t type, uint32_t nth);
  // Returns once the device has dealt with the buffers, of which there may be four.
  void request(std::initializer_list<Buffer> buffers, Wait wait);
  uint32_t readConfig(uint64_t offset) const;

 private:
  static constexpr uint16_t kQueueLength = 4;

  struct alignas(16) Queue {
    struct {
      uint64_t address;
      uint32_t length;
      uint16_t flags, next;
    } descriptors[kQueueLength];
    // Every request starts at descriptor 0, so this ring stays all zeros.
    struct {
      uint16_t flags, index, ring[kQueueLength], event;
    } available;
    struct alignas(4) {
      uint16_t flags, index;
      uint32_t ring[kQueueLength][2];
      uint16_t event;
    } used;
  };

  void start();
  volatile uint32_t& reg(uint64_t offset) const;

  uint64_t base_ = 0;
  uint32_t line_ = 0;
  Queue queue_{};
  Queue spare_{};  // shared by the queues that are never used
};

}  // namespace vmfork::probe
