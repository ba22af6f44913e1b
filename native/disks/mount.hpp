#pragma once

#include <string>

#include "os/descriptor.hpp"

namespace vmfork::disks {

// A FUSE mount that is attached nowhere, so that none can be left behind. Others reach it through /proc.
struct Mount {
  Descriptor device;
  Descriptor root;
};

// Mounts as root, or else in a user namespace, or else through `fusermount`, which may be empty and borrows
// `directory` for a moment. It forks, so no thread may have started. Throws FUSE_UNAVAILABLE.
Mount mountDetached(const std::string& directory, const std::string& fusermount);

// Attaches it at `directory` in a new mount namespace, from which its files can be bound into jails.
void attachPrivately(const Mount& mount, const std::string& directory);

}  // namespace vmfork::disks
