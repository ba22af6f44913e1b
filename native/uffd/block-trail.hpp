#pragma once

#include <mutex>
#include <unordered_map>
#include <vector>

#include "pages/geometry.hpp"

namespace vmfork {

struct BlockUse {
  BlockNumber block;
  bool isWrite;
};

// The order in which the shared guests of an image first mapped each block, and first wrote to it. Siblings
// that run side by side take turns in front, so all of them add to it.
class BlockTrail {
  friend class BlockFollower;

  std::mutex mutex_;
  std::vector<BlockUse> uses_;
  std::unordered_map<uint64_t, uint32_t> positions_;
};

// One guest's use of that order. It is told more each time that it turns up where its siblings went, so one
// that is idle or goes its own way gets next to nothing.
class BlockFollower {
 public:
  // The trail may be null, and must outlive it.
  explicit BlockFollower(BlockTrail* trail) : trail_(trail) {}

  // Notes a fault, and gives what siblings did after the same one.
  std::vector<BlockUse> follow(BlockUse fault);
  // Notes a use that took no fault.
  void note(BlockUse use);

 private:
  uint32_t positionOf(BlockUse use);

  BlockTrail* const trail_;
  uint32_t windowStart_ = 0;
  uint32_t windowEnd_ = 0;
  uint32_t reach_ = 1;
};

}  // namespace vmfork
