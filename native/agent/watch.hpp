#pragma once

#include <string>

#include "agent/helper.hpp"

namespace vmfork::agent {

// Writes an empty object once it watches, and then a line of JSON for each event, until nobody reads them.
void watchDirectory(const std::string& path, bool isRecursive, Outlet& outlet);

}  // namespace vmfork::agent
