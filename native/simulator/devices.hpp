#pragma once

#include <map>

#include "simulator/document.hpp"
#include "simulator/event-loop.hpp"

namespace vmfork::simulator {

// What a VM's devices hold on the host: the files of its drives, and the socket of its vsock.
class Devices {
 public:
  explicit Devices(EventLoop& loop) : loop_(loop) {}

  // Each takes the device's configuration, and replaces an earlier device of that id.
  void openDrive(const Value& drive);
  void openPmem(const Value& pmem);
  void bindVsock(const Value& vsock);

  const Descriptor& drive(const std::string& id) const { return drives_.at(id); }
  // From now on a connection to the vsock is refused, as by a guest that listens on no port.
  void start();
  void syncDrives() const;

 private:
  EventLoop& loop_;
  std::map<std::string, Descriptor> drives_;
  std::map<std::string, Descriptor> pmems_;
  Descriptor vsock_;
};

}  // namespace vmfork::simulator
