#pragma once

#include <cstdint>

#include "testing/probe/guest/firmware.hpp"

namespace vmfork::probe {

// Maps the devices and as much memory as the page tables hold, and returns that part of the layout.
MemoryLayout mapMemory(MemoryLayout layout);

void enableLocalApic();
void enableUartInterrupt();
// Lets a device's interrupts end a halt. Only the first three devices have a line that can.
bool openInterruptLine(uint32_t line);
void startOtherCpus();
void interruptOtherCpus();
void resetMachine();

// The time stamp counter, at the rate that KVM states for it.
class Clock {
 public:
  void calibrate();
  uint64_t nanoseconds() const;

 private:
  uint32_t multiplier_ = 0;
  int8_t shift_ = 0;
};

}  // namespace vmfork::probe
