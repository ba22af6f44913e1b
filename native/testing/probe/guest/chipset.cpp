#include "testing/probe/guest/chipset.hpp"

#include "testing/probe/guest/entry.hpp"

namespace vmfork::probe {
namespace {

constexpr uint64_t kMappedGiB = 180;
constexpr uint64_t kTableEntry = 0x27;
constexpr uint64_t kLargePageEntry = 0xE7;

constexpr uint64_t kApic = 0xFEE00000;
constexpr uint64_t kApicSpurious = 0xF0;
constexpr uint64_t kApicCommand = 0x300;
constexpr uint64_t kApicLine0 = 0x350;
constexpr uint32_t kApicEnabled = 0x100;
constexpr uint32_t kDeliverFromPic = 0x700;
constexpr uint32_t kToOtherCpus = 0xC4000;
constexpr uint32_t kDeliverInit = 0x500;
constexpr uint32_t kDeliverStartup = 0x600;
constexpr uint64_t kTrampolineAddress = 0x10000;

// These match the gates in entry.S.
constexpr uint8_t kFirstPicVector = 0x20;
constexpr uint32_t kUartLine = 4;
constexpr uint32_t kLastLine = 7;
constexpr uint32_t kWakeVector = 0x28;
constexpr uint32_t kSpuriousVector = 0x2F;

constexpr uint32_t kKvmClockMsr = 0x4B564D01;

struct alignas(32) KvmClock {
  uint32_t version;
  uint32_t unused[5];
  uint32_t multiplier;
  int8_t shift;
};

[[gnu::section(".directories")]] alignas(4096) uint64_t directories[kMappedGiB][512];
volatile KvmClock kvmClock;
uint8_t closedLines = 0xFF;

void writeApic(uint64_t offset, uint32_t value) {
  *physical<volatile uint32_t>(kApic + offset) = value;
}

}  // namespace

MemoryLayout mapMemory(MemoryLayout layout) {
  constexpr uint64_t kMostHighBytes = (kMappedGiB << 30) - kHighMemoryStart;
  if (layout.highBytes > kMostHighBytes) layout.highBytes = kMostHighBytes;
  for (uint64_t gib = 1; gib << 30 < kHighMemoryStart + layout.highBytes; ++gib) {
    for (uint64_t index = 0; index < 512; ++index)
      directories[gib][index] = gib << 30 | index << 21 | kLargePageEntry;
    __atomic_store_n(&directoryPointers[gib], addressOf(directories[gib]) | kTableEntry, __ATOMIC_SEQ_CST);
  }
  return layout;
}

void enableLocalApic() {
  writeApic(kApicSpurious, kApicEnabled | kSpuriousVector);
}

void enableUartInterrupt() {
  writeApic(kApicLine0, kDeliverFromPic);
  writePort(0x20, 0x11);  // initialise the PIC
  writePort(0x21, kFirstPicVector);
  writePort(0x21, 0x04);  // its slave is on line 2
  writePort(0x21, 0x03);  // it ends interrupts by itself
  openInterruptLine(kUartLine);
  writePort(0x3F9, 0x01);  // the UART interrupts on input
}

bool openInterruptLine(uint32_t line) {
  if (line < kUartLine || line > kLastLine) return false;
  if ((closedLines >> line & 1) != 0) writePort(0x21, closedLines &= ~(1U << line));
  return true;
}

void startOtherCpus() {
  const uint64_t bytes = addressOf(trampolineEnd) - addressOf(trampoline);
  for (uint64_t index = 0; index < bytes; ++index)
    *physical<volatile uint8_t>(kTrampolineAddress + index) = trampoline[index];
  writeApic(kApicCommand, kToOtherCpus | kDeliverInit);
  writeApic(kApicCommand, kToOtherCpus | kDeliverStartup | kTrampolineAddress >> 12);
}

void interruptOtherCpus() {
  writeApic(kApicCommand, kToOtherCpus | kWakeVector);
}

void resetMachine() {
  writePort(0x64, 0xFE);  // the keyboard controller's reset line
}

// kvmclock is switched off again, so that KVM never writes to guest memory behind the probe's back.
void Clock::calibrate() {
  writeMsr(kKvmClockMsr, static_cast<uint32_t>(addressOf(&kvmClock)) | 1);
  while (kvmClock.version == 0 || kvmClock.version % 2 == 1) __builtin_ia32_pause();
  writeMsr(kKvmClockMsr, 0);
  multiplier_ = kvmClock.multiplier;
  shift_ = kvmClock.shift;
}

uint64_t Clock::nanoseconds() const {
  const __uint128_t scaled = static_cast<__uint128_t>(__builtin_ia32_rdtsc()) * multiplier_;
  return static_cast<uint64_t>(scaled >> (32 - shift_));
}

}  // namespace vmfork::probe
