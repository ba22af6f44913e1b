#pragma once

namespace vmfork::launcher {

// The launcher waits for one byte on this socket, and answers on it with the messages below.
constexpr int kGateFd = 3;

// Sent first: an errno, or zero with the descriptor of the seccomp notifier.
using NotifierReport = int;

// Sent if it fails.
struct Report {
  int error = 0;
  char subject[256] = {};
};

}  // namespace vmfork::launcher
