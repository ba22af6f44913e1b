#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "os/mapping.hpp"
#include "pages/geometry.hpp"

namespace vmfork {

// The memory in which frozen blocks wait for their drains after their guests have changed them. It is a
// mapping of its own, so it cannot outgrow its size, and a block that is freed goes straight back to the
// kernel.
class SetAsideBudget {
 public:
  static constexpr uint64_t kDefaultBytes = uint64_t{512} << 20;

  struct Usage {
    uint64_t bytes = 0;
    uint64_t peakBytes = 0;
    uint64_t refusals = 0;  // blocks for which a write had to wait
  };

  // With less than a block, every write to a frozen block waits for the drain.
  explicit SetAsideBudget(uint64_t bytes);
  Usage usage() const;

 private:
  friend class SetAsideAccount;

  const uint64_t limit_;
  const Mapping arena_;
  mutable std::mutex mutex_;
  std::vector<uint32_t> freed_;
  uint32_t untouchedFrom_ = 0;
  Usage usage_;
};

// One guest's part of a budget. It may hold no more than is still free, so one that rewrites all of its
// memory takes half at most. A guest that finds no room waits for its own drain, and for nobody else's.
class SetAsideAccount : public std::enable_shared_from_this<SetAsideAccount> {
 public:
  using Block = std::shared_ptr<std::byte[]>;

  explicit SetAsideAccount(std::shared_ptr<SetAsideBudget> budget) : budget_(std::move(budget)) {}

  // Null if there is no room.
  Block take();
  void countRefusal();
  // Whether it holds over half of what it may.
  bool isPressed() const;

 private:
  void giveBack(uint32_t slot);
  uint64_t freeBytes() const { return budget_->limit_ - budget_->usage_.bytes; }

  const std::shared_ptr<SetAsideBudget> budget_;
  uint64_t bytes_ = 0;  // guarded by the budget's lock
};

}  // namespace vmfork
