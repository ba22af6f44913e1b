#pragma once

#include <cstdint>
#include <string>

#include "agent/wire.hpp"

namespace vmfork::agent {

// The kernel's counters since its boot.
struct Usage {
  int64_t cpuMs = 0;
  int64_t oomKills = 0;
};

Usage readUsage();
// Always 0 in a host process, where the counter is about strangers.
int64_t countOomKills();
// The counters since `before`, the memory, and the file system that holds `path`.
Reply describeUsage(const Usage& before, const std::string& path);

}  // namespace vmfork::agent
