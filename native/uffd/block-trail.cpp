#include "uffd/block-trail.hpp"

#include <algorithm>
#include <utility>

namespace vmfork {
namespace {

constexpr uint32_t kMaxUses = 65536;
// The guest waits for these, a few microseconds each.
constexpr uint32_t kMaxUsesAhead = 256;
// Siblings do not take quite the same faults in quite the same order.
constexpr uint32_t kOrderSlack = 64;
// No guest waits for so few, which a bare reply takes.
constexpr uint32_t kUnhinderedUses = 32;
// A leader that adds fewer than so many in this time is mostly computing, and spares its followers little.
constexpr uint32_t kBriskUses = 32;
constexpr auto kBriskTime = std::chrono::milliseconds(100);
constexpr auto kMaxLag = std::chrono::milliseconds(300);
// In all of a guest's life, so that no sibling can hold it back again and again.
constexpr auto kMaxWaiting = std::chrono::seconds(1);
static_assert(kBriskUses <= kUnhinderedUses);

uint64_t keyOf(BlockUse use) {
  return 2 * uint64_t{use.block} + (use.isWrite ? 1 : 0);
}

}  // namespace

bool BlockFollower::Window::isNear(uint32_t position) const {
  return position + kOrderSlack >= start && position <= end + kOrderSlack;
}

// Called under the trail's lock. A use that finds no room lies behind the last.
uint32_t BlockFollower::positionOf(BlockUse use) {
  if (const auto found = trail_->positions_.find(keyOf(use)); found != trail_->positions_.end())
    return found->second;
  const auto position = static_cast<uint32_t>(trail_->steps_.size());
  if (position == kMaxUses) return position;
  trail_->steps_.push_back({use, Clock::now(), this});
  trail_->positions_.emplace(keyOf(use), position);
  return position;
}

std::optional<Clock::time_point> BlockFollower::waitUntil(BlockUse fault) {
  if (trail_ == nullptr) return std::nullopt;
  const Clock::time_point now = Clock::now();
  if (const auto since = std::exchange(waitingSince_, std::nullopt))
    waited_ += std::min(now, waitedUntil_) - *since;
  if (waited_ >= kMaxWaiting) return std::nullopt;

  const std::lock_guard lock(trail_->mutex_);
  const auto found = trail_->positions_.find(keyOf(fault));
  if (found == trail_->positions_.end()) return std::nullopt;
  const uint32_t position = found->second;
  const BlockTrail::Step& step = trail_->steps_[position];
  if (step.leader == this || position < kUnhinderedUses || !expects(position)) return std::nullopt;
  // A fault that comes back early was woken by an idle CPU.
  if (position == waitedAt_ && now < waitedUntil_) return std::nullopt;
  const Clock::time_point lately = trail_->steps_[trail_->steps_.size() - kBriskUses].time;
  const Clock::time_point until = std::min(step.time + kMaxLag, lately + kBriskTime);
  if (until <= now) return std::nullopt;
  waitedAt_ = position;
  waitingSince_ = now;
  waitedUntil_ = until;
  return until;
}

std::vector<BlockUse> BlockFollower::follow(BlockUse fault) {
  if (trail_ == nullptr) return {};
  const std::lock_guard lock(trail_->mutex_);
  const auto known = static_cast<uint32_t>(trail_->steps_.size());
  const uint32_t position = positionOf(fault);
  if (!expects(position)) {
    reach_ = std::max(reach_ / 2, 1U);
  } else if (position < known) {
    reach_ = std::min(2 * reach_, kMaxUsesAhead);
  }
  if (!window_.isNear(position)) formerWindow_ = window_;
  window_ = {position, std::min(known, position + 1 + reach_)};
  std::vector<BlockUse> uses;
  for (uint32_t next = position + 1; next < window_.end; ++next) uses.push_back(trail_->steps_[next].use);
  return uses;
}

void BlockFollower::note(BlockUse use) {
  if (trail_ == nullptr) return;
  const std::lock_guard lock(trail_->mutex_);
  positionOf(use);
}

}  // namespace vmfork
