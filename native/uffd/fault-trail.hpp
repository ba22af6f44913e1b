#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <unordered_map>

#include "uffd/block-trail.hpp"
#include "uffd/fill-plan.hpp"
#include "uffd/first-writers.hpp"

namespace vmfork {

// The order in which the first guest of an image took its faults.
class FaultTrail {
 public:
  // These two serve guests with shared memory.
  BlockTrail blocks;
  FirstWriters writers;

 private:
  friend class TrailWalker;

  std::optional<uint32_t> find(PageNumber page, Fill fill) const;
  bool continuesLast(Fill fill) const;
  void record(PageNumber page, Fill fill);

  std::mutex mutex_;
  std::vector<Fill> fills_;
  std::unordered_map<PageNumber, uint32_t> positions_;  // of each faulting page in fills_
  std::map<PageNumber, uint32_t> sweeps_;  // the same by first page, of fills that are part of a sweep
  bool hasRecorder_ = false;
};

// One guest's use of a trail. Replay is paid for by faults: it reaches further each time the guest turns up
// where the trail said it would. So an idle or straying sibling is not filled with pages that it never uses.
class TrailWalker {
 public:
  // The trail may be null. The walker records if no other does.
  explicit TrailWalker(std::shared_ptr<FaultTrail> trail);
  TrailWalker(const TrailWalker&) = delete;
  TrailWalker& operator=(const TrailWalker&) = delete;
  ~TrailWalker();

  // Notes a fault and its fill, and adds what is likely to follow to `ahead`.
  void step(PageNumber page, Fill fill, std::deque<Fill>& ahead);
  // Adds the next stretch of the trail, for a guest that has caught up with the last.
  void hasten(std::deque<Fill>& ahead);

 private:
  void replayAfter(uint32_t position, std::deque<Fill>& ahead);
  void extendWindow(std::deque<Fill>& ahead);

  const std::shared_ptr<FaultTrail> trail_;
  bool records_ = false;
  uint32_t ownFrom_ = UINT32_MAX;  // what it recorded itself is no guide to it
  uint32_t windowStart_ = 0;
  uint32_t windowEnd_ = 0;
  uint32_t reach_;
};

}  // namespace vmfork
