#include "uffd/block-trail.hpp"

#include <algorithm>

namespace vmfork {
namespace {

constexpr uint32_t kMaxUses = 65536;
// The guest waits for these, a few microseconds each.
constexpr uint32_t kMaxUsesAhead = 256;
// Siblings do not take quite the same faults in quite the same order.
constexpr uint32_t kOrderSlack = 64;

}  // namespace

// Called under the trail's lock. A use that finds no room lies behind the last.
uint32_t BlockFollower::positionOf(BlockUse use) {
  const uint64_t key = 2 * uint64_t{use.block} + (use.isWrite ? 1 : 0);
  if (const auto found = trail_->positions_.find(key); found != trail_->positions_.end())
    return found->second;
  const auto position = static_cast<uint32_t>(trail_->uses_.size());
  if (position == kMaxUses) return position;
  trail_->uses_.push_back(use);
  trail_->positions_.emplace(key, position);
  return position;
}

std::vector<BlockUse> BlockFollower::follow(BlockUse fault) {
  if (trail_ == nullptr) return {};
  const std::lock_guard lock(trail_->mutex_);
  const auto known = static_cast<uint32_t>(trail_->uses_.size());
  const uint32_t position = positionOf(fault);
  const bool isExpected = position + kOrderSlack >= windowStart_ && position <= windowEnd_ + kOrderSlack;
  if (!isExpected) reach_ = std::max(reach_ / 4, 1U);
  if (isExpected && position < known) reach_ = std::min(2 * reach_, kMaxUsesAhead);
  windowStart_ = position;
  windowEnd_ = std::min(known, position + 1 + reach_);
  if (windowEnd_ <= position) return {};
  return {trail_->uses_.begin() + position + 1, trail_->uses_.begin() + windowEnd_};
}

void BlockFollower::note(BlockUse use) {
  if (trail_ == nullptr) return;
  const std::lock_guard lock(trail_->mutex_);
  positionOf(use);
}

}  // namespace vmfork
