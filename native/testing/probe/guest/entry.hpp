#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

// What entry.S offers to ring 3.
extern "C" {

extern std::atomic<uint32_t> wakeCount;
extern std::atomic<bool> uartSignalled;
extern uint64_t directoryPointers[512];
extern const uint8_t trampoline[];
extern const uint8_t trampolineEnd[];

void writePort(uint16_t port, uint8_t value);
void writeMsr(uint32_t msr, uint32_t value);
// `count` must not be zero.
void writeUart(const char* bytes, size_t count);
// Stops after a newline, or when the UART is empty.
size_t readUartLine(char* bytes, size_t capacity);
// Halts until an interrupt, unless wakeCount has moved on from `seen`.
void haltUnlessWoken(uint32_t seen);
}

namespace vmfork::probe {

// Memory is identity-mapped.
template <typename Value>
Value* physical(uint64_t address) {
  return reinterpret_cast<Value*>(address);
}

inline uint64_t addressOf(const volatile void* pointer) {
  return reinterpret_cast<uint64_t>(pointer);
}

}  // namespace vmfork::probe
