#include "uffd/fault-trail.hpp"

#include <utility>

namespace vmfork {
namespace {

constexpr size_t kMaxFills = 32768;
// Reaches are counted in pages.
constexpr uint32_t kFirstReach = 32;
constexpr uint32_t kCautiousReach = 4;
constexpr uint32_t kMaxReach = 4096;
constexpr size_t kMaxReplayFills = 512;
// Siblings do not take quite the same faults in quite the same order.
constexpr uint32_t kSlack = 8;

}  // namespace

TrailWalker::TrailWalker(std::shared_ptr<FaultTrail> trail) : trail_(std::move(trail)), reach_(kFirstReach) {
  if (!trail_) return;
  const std::lock_guard lock(trail_->mutex_);
  records_ = !std::exchange(trail_->hasRecorder_, true);
}

TrailWalker::~TrailWalker() {
  if (!records_) return;
  const std::lock_guard lock(trail_->mutex_);
  trail_->hasRecorder_ = false;
}

void TrailWalker::step(PageNumber page, Fill fill, std::deque<Fill>& ahead) {
  if (!trail_) return;
  const std::lock_guard lock(trail_->mutex_);
  if (const auto found = trail_->positions_.find(page); found != trail_->positions_.end()) {
    replayAfter(found->second, ahead);
  } else if (records_ && trail_->fills_.size() < kMaxFills) {
    trail_->fills_.push_back(fill);
    trail_->positions_.emplace(page, trail_->fills_.size() - 1);
  }
}

void TrailWalker::replayAfter(uint32_t position, std::deque<Fill>& ahead) {
  // The guest has overtaken a replay that is still going on.
  if (position >= windowStart_ && position < windowEnd_) return;
  const bool expected = position >= windowEnd_ && position <= windowEnd_ + kSlack;
  windowStart_ = windowEnd_ = position + 1;
  if (!expected) {
    reach_ = kCautiousReach;
    return;
  }
  const size_t end = std::min<size_t>(trail_->fills_.size(), windowStart_ + kMaxReplayFills);
  for (uint32_t pages = 0; windowEnd_ < end && pages < reach_; ++windowEnd_) {
    ahead.push_back(trail_->fills_[windowEnd_]);
    pages += ahead.back().pages.count;
  }
  if (windowEnd_ < trail_->fills_.size()) reach_ = std::min(kMaxReach, 4 * reach_);
}

}  // namespace vmfork
