#pragma once

#include "testing/probe/loop.hpp"
#include "testing/simulator/console.hpp"
#include "testing/simulator/devices.hpp"
#include "testing/simulator/guest-memory.hpp"
#include "testing/simulator/vcpus.hpp"

namespace vmfork::simulator {

// The probe's command loop on simulated hardware. It starts paused, and lasts as long as the process.
class Microvm final : public probe::Machine {
 public:
  struct Options {
    GuestMemory::Options memory;
    uint32_t vcpus;
    uint64_t clockNanoseconds;
    std::string consolePath;
  };

  Microvm(EventLoop& loop, Devices& devices, const Options& options, const Release& release);

  // Has the probe print its banner. Only a guest that was booted does.
  void announce() { probe::announce(writableState()); }
  // Writes what Firecracker's VMGenID device does at each boot and load.
  void writeGenerationId();

  void pause() { vcpus_.pause(); }
  void resume();
  bool isPaused() const { return vcpus_.isPaused(); }
  GuestMemory& memory() { return memory_; }

  uint64_t arenaBytes() const override { return memory_.bytes() - probe::kArenaFileOffset; }
  uint32_t cpuCount() const override { return cpuCount_; }
  uint64_t nanoseconds() const override;
  const uint32_t* readable(uint64_t offset) const override;
  uint32_t* writable(uint64_t offset) override;
  bool hasInput() const override { return console_.hasInput(); }
  size_t receive(char* bytes, size_t capacity) override { return console_.receive(bytes, capacity); }
  size_t send(const char* bytes, size_t count) override { return console_.send(bytes, count); }
  void wakeOtherCpus() override { vcpus_.wake(); }
  bool hasBalloon() override { return hasBalloon_; }
  void discard(uint64_t offset, uint64_t bytes) override;
  void reboot() override;
  uint64_t diskBytes(uint32_t disk) override { return devices_.diskBytes(disk); }
  bool transferPage(probe::Transfer transfer, uint32_t disk, uint64_t offset, uint32_t* page) override {
    return devices_.transferPage(transfer, disk, offset, page);
  }

 private:
  probe::State& writableState();

  Devices& devices_;
  uint32_t cpuCount_;
  bool hasBalloon_;
  uint64_t clockOrigin_;
  GuestMemory memory_;
  Vcpus vcpus_;
  Console console_;
};

}  // namespace vmfork::simulator
