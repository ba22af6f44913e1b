#include "simulator/devices.hpp"

#include <fcntl.h>
#include <sys/epoll.h>

#include <memory>

#include "simulator/files.hpp"
#include "simulator/refusal.hpp"
#include "simulator/sockets.hpp"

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
  drives_[at(drive, "drive_id").text] = openBackingFile(drive, flagAt(drive, "is_read_only"));
}

void Devices::openPmem(const Value& pmem) {
  pmems_[at(pmem, "id").text] = openBackingFile(pmem, flagAt(pmem, "read_only"));
}

void Devices::bindVsock(const Value& vsock) {
  vsock_ = inContext("Error binding to the host-side Unix socket",
                     [&] { return listenAt(at(vsock, "uds_path").text); });
}

void Devices::start() {
  if (!vsock_) return;
  loop_.watch(vsock_.get(), EPOLLIN, [this] {
    const auto connection = std::make_shared<Descriptor>(acceptFrom(vsock_));
    if (!*connection) return true;
    // Closing before the CONNECT line is read would reset the connection instead of ending it.
    loop_.watch(connection->get(), EPOLLIN, [connection] {
      char line[32];
      [[maybe_unused]] const ssize_t count = ::read(connection->get(), line, sizeof line);
      return false;
    });
    return true;
  });
}

void Devices::syncDrives() const {
  for (const auto& [id, file] : drives_) ::fsync(file.get());
}

}  // namespace vmfork::simulator
