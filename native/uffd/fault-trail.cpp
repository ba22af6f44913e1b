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
constexpr uint32_t kMaxJoinedPages = 256;

bool isSweep(const Fill& fill) {
  return fill.pages.count > kBlockPages;
}

}  // namespace

// Where a sweep faults depends on timing, so any page of one will do.
std::optional<uint32_t> FaultTrail::find(PageNumber page, Fill fill) const {
  if (const auto found = positions_.find(page); found != positions_.end()) return found->second;
  const auto after = sweeps_.upper_bound(page);
  if (!isSweep(fill) || after == sweeps_.begin()) return std::nullopt;
  const uint32_t position = std::prev(after)->second;
  return fills_[position].pages.contains(page) ? std::optional(position) : std::nullopt;
}

// A sweep that overtakes its read-ahead adds only a block or two with each fault.
bool FaultTrail::continuesLast(Fill fill) const {
  return isSweep(fill) && !fills_.empty() && fill.pages.contains(fills_.back().pages.end() - 1) &&
         fill.pages.end() > fills_.back().pages.end();
}

void FaultTrail::record(PageNumber page, Fill fill) {
  if (fills_.size() == kMaxFills) return;
  const bool sweeps = isSweep(fill);
  if (continuesLast(fill)) {
    PageRange& last = fills_.back().pages;
    fill.pages = {last.end(), fill.pages.end() - last.end()};
    page = fill.pages.first;
    if (last.count + fill.pages.count <= kMaxJoinedPages) {
      last.count += fill.pages.count;
      return;
    }
  }
  positions_.emplace(page, fills_.size());
  if (sweeps) sweeps_.emplace(fill.pages.first, fills_.size());
  fills_.push_back(fill);
}

TrailWalker::TrailWalker(std::shared_ptr<FaultTrail> trail) : trail_(std::move(trail)), reach_(kFirstReach) {
  if (!trail_) return;
  const std::lock_guard lock(trail_->mutex_);
  records_ = !std::exchange(trail_->hasRecorder_, true);
  if (records_) ownFrom_ = trail_->fills_.size();
}

TrailWalker::~TrailWalker() {
  if (!records_) return;
  const std::lock_guard lock(trail_->mutex_);
  trail_->hasRecorder_ = false;
}

void TrailWalker::step(PageNumber page, Fill fill, std::deque<Fill>& ahead) {
  if (!trail_) return;
  const std::lock_guard lock(trail_->mutex_);
  const std::optional<uint32_t> position = trail_->find(page, fill);
  if (records_ && (!position || trail_->continuesLast(fill))) {
    trail_->record(page, fill);
  } else if (position && *position < ownFrom_) {
    replayAfter(*position, ahead);
  }
}

void TrailWalker::hasten(std::deque<Fill>& ahead) {
  const std::lock_guard lock(trail_->mutex_);
  extendWindow(ahead);
}

void TrailWalker::replayAfter(uint32_t position, std::deque<Fill>& ahead) {
  // The guest has overtaken a replay that is still going on.
  if (position >= windowStart_ && position < windowEnd_) return;
  const bool expected = position >= windowEnd_ && position <= windowEnd_ + kSlack;
  windowStart_ = windowEnd_ = position + 1;
  if (expected) {
    extendWindow(ahead);
  } else {
    reach_ = kCautiousReach;
  }
}

void TrailWalker::extendWindow(std::deque<Fill>& ahead) {
  const size_t end = std::min<size_t>(trail_->fills_.size(), windowEnd_ + kMaxReplayFills);
  for (uint32_t pages = 0; windowEnd_ < end && pages < reach_; ++windowEnd_) {
    ahead.push_back(trail_->fills_[windowEnd_]);
    pages += ahead.back().pages.count;
  }
  if (windowEnd_ < trail_->fills_.size()) reach_ = std::min(kMaxReach, 4 * reach_);
}

}  // namespace vmfork
