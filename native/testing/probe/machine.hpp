#pragma once

#include <cstddef>
#include <cstdint>

namespace vmfork::probe {

constexpr uint64_t kPageBytes = 4096;
constexpr uint32_t kMaxCpus = 32;
constexpr uint32_t kMaxDisks = 4;
// Where the arena starts in the memory file. The probe itself lives below.
constexpr uint64_t kArenaFileOffset = uint64_t{2} << 20;
// The most that Firecracker's balloon takes in one request.
constexpr uint64_t kMaxDiscardBytes = 256 * kPageBytes;
constexpr uint32_t kTileBytes = 256 * kPageBytes;

enum class Transfer : uint8_t { FromDisk, ToDisk };

// What the command loop runs on: a virtual machine's hardware, or the simulator. Offsets are in the arena.
class Machine {
 public:
  virtual uint64_t arenaBytes() const = 0;
  virtual uint32_t cpuCount() const = 0;
  virtual uint64_t nanoseconds() const = 0;

  // Both pointers are valid up to the end of their page.
  virtual const uint32_t* readable(uint64_t offset) const = 0;
  virtual uint32_t* writable(uint64_t offset) = 0;

  // Cheap enough to ask after every page. It may say yes when there is nothing to receive.
  virtual bool hasInput() const = 0;
  virtual size_t receive(char* bytes, size_t capacity) = 0;
  virtual size_t send(const char* bytes, size_t count) = 0;

  virtual void wakeOtherCpus() = 0;
  virtual bool hasBalloon() = 0;
  virtual void discard(uint64_t offset, uint64_t bytes) = 0;
  virtual void reboot() = 0;

  // Disks count from zero, the root drive first. One that is absent has no bytes.
  virtual uint64_t diskBytes(uint32_t disk) = 0;
  // The disk must be present. `offset` is on the disk.
  virtual bool transferPage(Transfer transfer, uint32_t disk, uint64_t offset, uint32_t* page) = 0;
  // Moves up to kTileBytes at the start of the arena. A real device takes them in one request.
  virtual bool transferTile(Transfer transfer, uint32_t disk, uint64_t offset, uint32_t bytes) {
    for (uint64_t done = 0; done < bytes; done += kPageBytes) {
      uint32_t* page =
          transfer == Transfer::FromDisk ? writable(done) : const_cast<uint32_t*>(readable(done));
      if (!transferPage(transfer, disk, offset + done, page)) return false;
    }
    return true;
  }

 protected:
  ~Machine() = default;
};

// Idle means that the vCPU may halt until input arrives or another vCPU wakes it.
enum class Activity : uint8_t { Busy, Idle };

}  // namespace vmfork::probe
