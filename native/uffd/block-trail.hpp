#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "os/threads.hpp"
#include "pages/geometry.hpp"

namespace vmfork {

class BlockFollower;

struct BlockUse {
  BlockNumber block;
  bool isWrite;
};

// The order in which the shared guests of an image first mapped each block, and first wrote to it. Any of
// them may be in front, so all of them add to it.
class BlockTrail {
  friend class BlockFollower;

  struct Step {
    BlockUse use;
    Clock::time_point time;
    const BlockFollower* leader;  // only compared
  };

  std::mutex mutex_;
  std::vector<Step> steps_;
  std::unordered_map<uint64_t, uint32_t> positions_;
};

// One guest's use of that order. It is told more each time that it turns up where its siblings went, so one
// that is idle or goes its own way gets next to nothing.
class BlockFollower {
 public:
  // The trail may be null, and must outlive it.
  explicit BlockFollower(BlockTrail* trail) : trail_(trail) {}

  // Until when a fault may wait, because a sibling has just taken it too and is going on briskly.
  std::optional<Clock::time_point> waitUntil(BlockUse fault);
  // Notes a fault, and gives what siblings did after the same one.
  std::vector<BlockUse> follow(BlockUse fault);
  // Notes a use that took no fault.
  void note(BlockUse use);
  // Whether its last faults were where its siblings' had been.
  bool isInStep() const { return reach_ > 2; }

 private:
  struct Window {
    uint32_t start = 0;
    uint32_t end = 0;

    bool isNear(uint32_t position) const;
  };

  uint32_t positionOf(BlockUse use);
  bool expects(uint32_t position) const { return window_.isNear(position) || formerWindow_.isNear(position); }

  BlockTrail* const trail_;
  Window window_;
  Window formerWindow_;  // one stray fault does not lose the place
  uint32_t reach_ = 1;
  uint32_t waitedAt_ = 0;
  std::optional<Clock::time_point> waitingSince_;
  Clock::time_point waitedUntil_;
  Clock::duration waited_{};
};

}  // namespace vmfork
