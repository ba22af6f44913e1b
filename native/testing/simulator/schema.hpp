#pragma once

#include "testing/simulator/document.hpp"
#include "testing/simulator/release.hpp"

namespace vmfork::simulator {

// Parses a request's body as the named shape of schema.cpp, and fills in its defaults.
// Refuses a member that is unknown to the release, missing or of the wrong type.
Value readBody(std::string_view body, std::string_view shape, const Release& release);

}  // namespace vmfork::simulator
