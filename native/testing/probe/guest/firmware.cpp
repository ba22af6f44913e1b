#include "testing/probe/guest/firmware.hpp"

#include "testing/probe/guest/entry.hpp"

namespace vmfork::probe {
namespace {

// Offsets in Linux's boot parameters.
constexpr uint64_t kMemoryMapCount = 0x1E8;
constexpr uint64_t kCommandLinePointer = 0x228;
constexpr uint64_t kMemoryMap = 0x2D0;
constexpr uint64_t kMemoryMapEntryBytes = 20;
constexpr uint32_t kUsableMemory = 1;

// ACPI.
constexpr uint64_t kRootPointer = 0xE0000;
constexpr uint64_t kRootTableAddress = 24;
constexpr uint64_t kTableHeaderBytes = 36;
constexpr uint64_t kApicTableHeaderBytes = 44;
constexpr uint32_t kApicSignature = 0x43495041;
constexpr uint8_t kLocalApicEntry = 0;

template <typename Value>
Value load(uint64_t address) {
  Value value;
  __builtin_memcpy(&value, physical<const void>(address), sizeof value);
  return value;
}

uint64_t endOfTable(uint64_t table) {
  return table + load<uint32_t>(table + 4);
}

uint32_t countLocalApics(uint64_t table) {
  uint32_t count = 0;
  for (uint64_t entry = table + kApicTableHeaderBytes; entry < endOfTable(table);
       entry += load<uint8_t>(entry + 1)) {
    if (load<uint8_t>(entry) == kLocalApicEntry) ++count;
  }
  return count;
}

}  // namespace

MemoryLayout readMemoryLayout(uint64_t bootParameters) {
  MemoryLayout layout{};
  for (uint64_t index = 0; index < load<uint8_t>(bootParameters + kMemoryMapCount); ++index) {
    const uint64_t entry = bootParameters + kMemoryMap + index * kMemoryMapEntryBytes;
    if (load<uint32_t>(entry + 16) != kUsableMemory) continue;
    const auto start = load<uint64_t>(entry);
    const auto bytes = load<uint64_t>(entry + 8);
    if (start == kHighMemoryStart) layout.highBytes = bytes;
    if (start < kHighMemoryStart && start + bytes > layout.lowBytes) layout.lowBytes = start + bytes;
  }
  return layout;
}

const char* readCommandLine(uint64_t bootParameters) {
  return physical<const char>(load<uint32_t>(bootParameters + kCommandLinePointer));
}

uint32_t readCpuCount() {
  const auto root = load<uint64_t>(kRootPointer + kRootTableAddress);
  if (root == 0) return 1;  // Firecracker 1.7 has no ACPI
  for (uint64_t entry = root + kTableHeaderBytes; entry < endOfTable(root); entry += 8) {
    const auto table = load<uint64_t>(entry);
    if (load<uint32_t>(table) == kApicSignature) return countLocalApics(table);
  }
  return 1;
}

}  // namespace vmfork::probe
