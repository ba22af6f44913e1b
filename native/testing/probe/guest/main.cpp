#include "testing/probe/guest/chipset.hpp"
#include "testing/probe/guest/devices.hpp"
#include "testing/probe/guest/entry.hpp"
#include "testing/probe/loop.hpp"

namespace vmfork::probe {
namespace {

class VirtualMachine final : public Machine {
 public:
  void boot(uint64_t bootParameters) {
    layout_ = mapMemory(readMemoryLayout(bootParameters));
    commandLine_ = readCommandLine(bootParameters);
    cpuCount_ = readCpuCount();
    clock_.calibrate();
    enableLocalApic();
    enableUartInterrupt();
    if (cpuCount_ > 1) startOtherCpus();
    for (uint32_t seen = wakeCount; joinedCpus_ + 1 < cpuCount_; seen = wakeCount) haltUnlessWoken(seen);
  }

  void join() {
    enableLocalApic();
    ++joinedCpus_;
    wakeOtherCpus();
  }

  uint64_t arenaBytes() const override { return layout_.lowBytes + layout_.highBytes - kArenaFileOffset; }
  uint32_t cpuCount() const override { return cpuCount_; }
  uint64_t nanoseconds() const override { return clock_.nanoseconds(); }
  const uint32_t* readable(uint64_t offset) const override { return physical<uint32_t>(addressAt(offset)); }
  uint32_t* writable(uint64_t offset) override { return physical<uint32_t>(addressAt(offset)); }
  bool hasInput() const override { return uartSignalled; }

  size_t receive(char* bytes, size_t capacity) override {
    uartSignalled = false;
    const size_t count = readUartLine(bytes, capacity);
    // Bytes that are already waiting raise no further interrupt.
    if (count > 0) uartSignalled = true;
    return count;
  }

  size_t send(const char* bytes, size_t count) override {
    writeUart(bytes, count);
    return count;
  }

  void wakeOtherCpus() override {
    ++wakeCount;
    if (cpuCount_ > 1) interruptOtherCpus();
  }

  bool hasBalloon() override { return balloon_.attach(commandLine_); }
  void discard(uint64_t offset, uint64_t bytes) override { balloon_.inflate(addressAt(offset), bytes); }
  void reboot() override { resetMachine(); }

  uint64_t diskBytes(uint32_t disk) override {
    return disks_[disk].attach(commandLine_, disk) ? disks_[disk].bytes() : 0;
  }

  bool transferPage(Transfer transfer, uint32_t disk, uint64_t offset, uint32_t* page) override {
    return disks_[disk].transfer(transfer, offset, page, kPageBytes, Wait::Poll);
  }

  bool transferTile(Transfer transfer, uint32_t disk, uint64_t offset, uint32_t bytes) override {
    return disks_[disk].transfer(transfer, offset, writable(0), bytes, Wait::Halt);
  }

 private:
  uint64_t addressAt(uint64_t offset) const {
    const uint64_t fileOffset = kArenaFileOffset + offset;
    return fileOffset < layout_.lowBytes ? fileOffset : kHighMemoryStart + fileOffset - layout_.lowBytes;
  }

  MemoryLayout layout_{};
  const char* commandLine_ = nullptr;
  uint32_t cpuCount_ = 0;
  std::atomic<uint32_t> joinedCpus_;
  Clock clock_;
  Balloon balloon_;
  Disk disks_[kMaxDisks];
};

// Nothing runs constructors here.
constinit VirtualMachine machine;
alignas(kPageBytes) constinit State state{};

}  // namespace

extern "C" [[noreturn]] void guestMain(uint32_t cpu, uint64_t bootParameters) {
  if (cpu == 0) {
    machine.boot(bootParameters);
    announce(state);
  } else {
    machine.join();
  }
  for (;;) {
    const uint32_t seen = wakeCount;
    if (step(state, machine, cpu) == Activity::Idle) haltUnlessWoken(seen);
  }
}

}  // namespace vmfork::probe
