#pragma once

#include "agent/wire.hpp"

namespace vmfork::agent {

// The blocks of a file system that hold nothing, from the request's `offset` on. Without one, -1, there are
// none.
Reply listFreeSpace(int fileSystem, const Request& request);

}  // namespace vmfork::agent
