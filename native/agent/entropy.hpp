#pragma once

#include <string_view>

namespace vmfork::agent {

// Gives the kernel's generator a new key, which depends on up to 512 bytes of `entropy`.
void reseed(std::string_view entropy);
// The same with bytes from the entropy device, which Firecracker draws on the host.
void reseedFromDevice();

}  // namespace vmfork::agent
