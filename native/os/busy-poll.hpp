#pragma once

#include <algorithm>

#include "os/threads.hpp"

namespace vmfork {

// Polls for a moment in place of sleeping, since waking a thread on an idle CPU costs more than serving a
// fault. Polling in vain may have kept the guest off this very CPU, so each miss doubles the rest from it.
class BusyPoll {
 public:
  // Returns whether `attempt` succeeded. It may not be called at all.
  template <typename Attempt>
  bool tryBriefly(Attempt attempt) {
    if (turnsToSkip_ > 0) {
      --turnsToSkip_;
      return false;
    }
    for (const auto deadline = Clock::now() + kPollTime; Clock::now() < deadline;) {
      if (!attempt()) continue;
      penalty_ /= 2;
      return true;
    }
    turnsToSkip_ = penalty_ = std::min(2 * penalty_ + 1, kMaxPenalty);
    return false;
  }

 private:
  static constexpr auto kPollTime = std::chrono::microseconds(60);
  static constexpr unsigned kMaxPenalty = 255;

  // It starts with a rest, because a guest that has just been loaded competes with its siblings.
  unsigned turnsToSkip_ = 64;
  unsigned penalty_ = 0;
};

}  // namespace vmfork
