#pragma once

#include <sys/mman.h>

#include <atomic>
#include <mutex>
#include <vector>

#include "os/error.hpp"
#include "os/file.hpp"

namespace vmfork::disks {

// One byte for each drive, in a file that the library has open too. It sets the byte while the guest is
// paused, and the drive seals its top before the next write. So a pause never waits for this process.
class SealFlags {
 public:
  class Flag {
   public:
    explicit Flag(SealFlags& flags) : flags_(flags), offset_(flags.allocate()) { take(); }
    Flag(const Flag&) = delete;
    Flag& operator=(const Flag&) = delete;
    ~Flag() { flags_.release(offset_); }

    uint32_t offset() const { return offset_; }
    // Clears it, and returns whether it was set.
    bool take() { return std::atomic_ref(flags_.bytes_[offset_]).exchange(0) != 0; }

   private:
    SealFlags& flags_;
    const uint32_t offset_;
  };

  SealFlags() {
    file_.resize(kMaxDrives);
    void* address = ::mmap(nullptr, kMaxDrives, PROT_READ | PROT_WRITE, MAP_SHARED, file_.fd(), 0);
    if (address == MAP_FAILED) throw systemError("mmap", "");
    bytes_ = static_cast<uint8_t*>(address);
    for (uint32_t offset = kMaxDrives; offset-- > 0;) unused_.push_back(offset);
  }
  ~SealFlags() { ::munmap(bytes_, kMaxDrives); }

  const File& file() const { return file_; }

 private:
  static constexpr uint32_t kMaxDrives = 65536;

  uint32_t allocate() {
    const std::lock_guard lock(mutex_);
    if (unused_.empty()) throw Error("RESOURCE_LIMIT", "A host serves at most 65536 drives. Close some VMs.");
    const uint32_t offset = unused_.back();
    unused_.pop_back();
    return offset;
  }

  void release(uint32_t offset) {
    const std::lock_guard lock(mutex_);
    unused_.push_back(offset);
  }

  const File file_ = File::createInMemory("vmfork-seals");
  uint8_t* bytes_ = nullptr;
  std::mutex mutex_;
  std::vector<uint32_t> unused_;
};

}  // namespace vmfork::disks
