#pragma once

#include <string>
#include <string_view>

#include "os/descriptor.hpp"

// Unix stream sockets.
namespace vmfork::simulator {

// Refuses a path that exists. Accepting never blocks.
Descriptor listenAt(const std::string& path);
Descriptor acceptFrom(const Descriptor& listener);
Descriptor connectTo(const std::string& path);

// Tells whether all of it went out. `attachedFd` travels with the first byte.
bool sendText(const Descriptor& socket, std::string_view text, int attachedFd = -1);

}  // namespace vmfork::simulator
