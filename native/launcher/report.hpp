#pragma once

namespace vmfork::launcher {

// The launcher waits for one byte on this socket, and answers on it only if it fails.
constexpr int kGateFd = 3;

struct Report {
  int error = 0;
  char subject[256] = {};
};

}  // namespace vmfork::launcher
