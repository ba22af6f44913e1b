#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <chrono>
#include <cstdint>

namespace vmfork {

// A number that one thread at a time changes, and any may read.
class Counter {
 public:
  void operator+=(int64_t change) { set(get() + change); }
  void set(int64_t value) { value_.store(value, std::memory_order_relaxed); }
  int64_t get() const { return value_.load(std::memory_order_relaxed); }

 private:
  std::atomic<int64_t> value_ = 0;
};

// Durations in buckets, four to each doubling, from a microsecond to several seconds.
class LatencyHistogram {
 public:
  static constexpr size_t kBuckets = 96;

  void add(std::chrono::nanoseconds duration) {
    const uint64_t ticks = static_cast<uint64_t>(duration.count()) / kTickNanoseconds;
    const uint64_t shift = std::bit_width(ticks | 4) - 3;
    counts_[std::min<uint64_t>(kBuckets - 1, 4 * shift + (ticks >> shift))] += 1;
  }

  int64_t count(size_t bucket) const { return counts_[bucket].get(); }

  static uint64_t upperBoundNanoseconds(size_t bucket) {
    const uint64_t shift = bucket < 4 ? 0 : bucket / 4 - 1;
    return ((bucket - 4 * shift + 1) << shift) * kTickNanoseconds;
  }

 private:
  static constexpr uint64_t kTickNanoseconds = 250;

  std::array<Counter, kBuckets> counts_;
};

struct GuestCounters {
  Counter missingFaults;
  Counter writeFaults;
  Counter filledPages;
  Counter mappedPages;
  Counter replayedPages;
  Counter discardedPages;
  Counter preservedPages;
  Counter dirtyBlocks;
  Counter writableBlocks;
  Counter captures;
  LatencyHistogram latency;
};

}  // namespace vmfork
