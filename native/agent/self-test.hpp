#pragma once

namespace vmfork::agent {

// Checks a freshly booted guest without vsock. It prints a line for each check, then "selftest passed" or
// "selftest failed".
void runSelfTest();

}  // namespace vmfork::agent
