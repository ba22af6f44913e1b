#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "os/descriptor.hpp"
#include "testing/probe/machine.hpp"
#include "testing/simulator/document.hpp"

namespace vmfork::simulator {

// The files of a VM's drives.
class Devices {
 public:
  // Each takes the device's configuration, and replaces an earlier device of that id.
  void openDrive(const Value& drive);
  void openPmem(const Value& pmem);

  void syncDrives() const;

  // These two are for a vCPU, and are as in probe::Machine.
  uint64_t diskBytes(uint32_t disk);
  bool transferPage(probe::Transfer transfer, uint32_t disk, uint64_t offset, uint32_t* page);

 private:
  struct Drive {
    std::string id;
    Descriptor file;
    uint64_t bytes;
  };

  std::mutex drivesMutex_;
  std::vector<Drive> drives_;  // in the guest's order
  std::map<std::string, Descriptor> pmems_;
};

}  // namespace vmfork::simulator
