#include "testing/simulator/devices.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cstring>

#include "testing/simulator/files.hpp"
#include "testing/simulator/refusal.hpp"

namespace vmfork::simulator {
namespace {

Descriptor openBackingFile(const Value& device, bool isReadOnly) {
  const std::string& path = at(device, "path_on_host").text;
  try {
    return openFile(path, isReadOnly ? O_RDONLY : O_RDWR);
  } catch (const Refusal& refusal) {
    throw Refusal(std::string("Error manipulating the backing file: ") + refusal.what() + ' ' + path);
  }
}

}  // namespace

void Devices::openDrive(const Value& drive) {
  Drive opened{at(drive, "drive_id").text, openBackingFile(drive, flagAt(drive, "is_read_only")), 0};
  opened.bytes = std::max<off_t>(::lseek(opened.file.get(), 0, SEEK_END), 0);
  const std::lock_guard lock(drivesMutex_);
  if (const auto earlier = std::ranges::find(drives_, opened.id, &Drive::id); earlier != drives_.end()) {
    *earlier = std::move(opened);
  } else {
    drives_.insert(flagAt(drive, "is_root_device") ? drives_.begin() : drives_.end(), std::move(opened));
  }
}

void Devices::openPmem(const Value& pmem) {
  pmems_[at(pmem, "id").text] = openBackingFile(pmem, flagAt(pmem, "read_only"));
}

void Devices::syncDrives() const {
  for (const Drive& drive : drives_) ::fsync(drive.file.get());
}

uint64_t Devices::diskBytes(uint32_t disk) {
  const std::lock_guard lock(drivesMutex_);
  return disk < drives_.size() ? drives_[disk].bytes : 0;
}

bool Devices::transferPage(probe::Transfer transfer, uint32_t disk, uint64_t offset, uint32_t* page) {
  char buffer[probe::kPageBytes];  // `page` may be guest memory, which the kernel may not touch
  const bool reads = transfer == probe::Transfer::FromDisk;
  if (!reads) std::memcpy(buffer, page, sizeof buffer);
  std::unique_lock lock(drivesMutex_);
  const int fd = drives_.at(disk).file.get();
  const ssize_t count = reads ? ::pread(fd, buffer, sizeof buffer, static_cast<off_t>(offset))
                              : ::pwrite(fd, buffer, sizeof buffer, static_cast<off_t>(offset));
  lock.unlock();
  if (count != sizeof buffer) return false;
  if (reads) std::memcpy(page, buffer, sizeof buffer);
  return true;
}

}  // namespace vmfork::simulator
