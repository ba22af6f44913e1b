#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "testing/probe/machine.hpp"
#include "testing/simulator/document.hpp"
#include "testing/simulator/event-loop.hpp"

namespace vmfork::simulator {

// What a VM's devices hold on the host: the files of its drives, and the socket of its vsock.
class Devices {
 public:
  explicit Devices(EventLoop& loop) : loop_(loop) {}

  // Each takes the device's configuration, and replaces an earlier device of that id.
  void openDrive(const Value& drive);
  void openPmem(const Value& pmem);
  void bindVsock(const Value& vsock);

  // From now on a connection to the vsock is refused, as by a guest that listens on no port.
  void start();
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

  EventLoop& loop_;
  std::mutex drivesMutex_;
  std::vector<Drive> drives_;  // in the guest's order
  std::map<std::string, Descriptor> pmems_;
  Descriptor vsock_;
};

}  // namespace vmfork::simulator
