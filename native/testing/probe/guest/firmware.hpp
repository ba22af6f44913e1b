#pragma once

#include <cstdint>

// Reads what Firecracker tells a kernel about its machine.
namespace vmfork::probe {

constexpr uint64_t kHighMemoryStart = uint64_t{4} << 30;

struct MemoryLayout {
  uint64_t lowBytes;   // from address zero
  uint64_t highBytes;  // from kHighMemoryStart
};

MemoryLayout readMemoryLayout(uint64_t bootParameters);
const char* readCommandLine(uint64_t bootParameters);
uint32_t readCpuCount();

}  // namespace vmfork::probe
