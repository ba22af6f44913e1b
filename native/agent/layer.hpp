#pragma once

#include "agent/helper.hpp"

namespace vmfork::agent {

// Writes the changes of changes.hpp as a layer of a container image: a pax tar with whiteouts.
void writeLayer(Outlet& outlet);

}  // namespace vmfork::agent
