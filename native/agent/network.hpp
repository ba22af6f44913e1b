#pragma once

#include <cstdint>
#include <string>

namespace vmfork::agent {

struct Ipv4Settings {
  uint32_t address = 0;  // these two are in network byte order
  uint32_t gateway = 0;  // zero for none
  unsigned prefix = 32;
};

uint32_t parseIpv4(const std::string& text);
void bringUpLoopback();
// Replaces the address and default route of eth0.
void configureEthernet(const Ipv4Settings& settings);

}  // namespace vmfork::agent
