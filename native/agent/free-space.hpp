#pragma once

#include "agent/wire.hpp"

namespace vmfork::agent {

// The blocks of a file system that hold nothing, from the request's `offset` on. Without one, -1, there are
// none.
Reply listFreeSpace(int fileSystem, const Request& request);

// The same for the kernel's free memory, by physical address and in whole blocks of 64 KiB.
Reply listFreeMemory(const Request& request);

}  // namespace vmfork::agent
