#include "uffd/set-aside.hpp"

namespace vmfork {
namespace {

constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, from Linux 5.14

}  // namespace

SetAsideBudget::SetAsideBudget(uint64_t bytes)
    : limit_(bytes / kBlockBytes * kBlockBytes), arena_(std::max<uint64_t>(limit_, kBlockBytes)) {
  // One block would otherwise keep a whole huge page.
  ::madvise(arena_.data(), arena_.size(), MADV_NOHUGEPAGE);
  // So that giving a block back cannot fail.
  freed_.reserve(arena_.size() / kBlockBytes);
}

SetAsideBudget::Usage SetAsideBudget::usage() const {
  const std::lock_guard lock(mutex_);
  return usage_;
}

SetAsideAccount::Block SetAsideAccount::take() {
  SetAsideBudget& budget = *budget_;
  std::unique_lock lock(budget.mutex_);
  if (bytes_ >= freeBytes()) return nullptr;
  if (budget.freed_.empty()) budget.freed_.push_back(budget.untouchedFrom_++);
  const uint32_t slot = budget.freed_.back();
  budget.freed_.pop_back();
  bytes_ += kBlockBytes;
  budget.usage_.bytes += kBlockBytes;
  budget.usage_.peakBytes = std::max(budget.usage_.peakBytes, budget.usage_.bytes);
  lock.unlock();
  // One call costs less than a fault for each page.
  ::madvise(budget.arena_.data() + slot * kBlockBytes, kBlockBytes, kPopulateWrite);
  return {budget.arena_.data() + slot * kBlockBytes,
          [self = shared_from_this(), slot](std::byte*) { self->giveBack(slot); }};
}

void SetAsideAccount::countRefusal() {
  const std::lock_guard lock(budget_->mutex_);
  ++budget_->usage_.refusals;
}

bool SetAsideAccount::isPressed() const {
  const std::lock_guard lock(budget_->mutex_);
  return 3 * bytes_ > freeBytes();
}

void SetAsideAccount::giveBack(uint32_t slot) {
  ::madvise(budget_->arena_.data() + slot * kBlockBytes, kBlockBytes, MADV_DONTNEED);
  const std::lock_guard lock(budget_->mutex_);
  budget_->freed_.push_back(slot);
  bytes_ -= kBlockBytes;
  budget_->usage_.bytes -= kBlockBytes;
}

}  // namespace vmfork
