#include "uffd/guest.hpp"

namespace vmfork {

// Called under the lock. Siblings in step would each do everything the slow way. So while the CPUs are full,
// one goes ahead, and the others gain by its trail.
bool Guest::letsSiblingLead(PageNumber page, bool isWrite) {
  if (hasBegunCapture_) return false;
  const auto deadline = follower_.waitUntil({blockOf(page), isWrite});
  if (!deadline || !parked_.add(page)) return deadline.has_value();
  try {
    engine_.idle.post(*deadline, [resume = resumerOf(page)] { resume({}); });
    return true;
  } catch (...) {
    // Short of threads or descriptors, it goes on at once.
    parked_.remove(page);
    return false;
  }
}

// The thread that waits may be one that a pause needs.
void Guest::stopWaitingForSiblings() {
  if (share_ == nullptr) return;
  const std::lock_guard lock(mutex_);
  if (std::exchange(hasBegunCapture_, true)) return;
  for (const PageNumber page : parked_.all()) wake(page);
}

// Called under the lock, before the guest is woken. It maps only what the file holds, so it waits for no
// disk.
void Guest::followSiblings(BlockUse fault) {
  for (const auto [block, isWrite] : follower_.follow(fault)) {
    // A trail may come from a guest that was laid out differently.
    const PageRange pages = PageRange::ofBlocks(block);
    if (block == fault.block || !layout_.regionOf(pages.first).pages.contains(pages.end() - 1)) continue;
    if (claimHeld(pages, true)) pages_.map(pages);
    // After a capture, each guess would cost a copy of the old bytes.
    if (!isWrite || hasBegunCapture_ || pages_.dirty().has(block) || pages_.mappedIn(block) == 0) continue;
    noteWrites(pages);
    pages_.unprotect(pages);
  }
}

// Called under the lock, before these pages are unprotected.
void Guest::noteWrites(PageRange pages) {
  if (!trail_ || !reader_ || hasBegunCapture_) return;
  for (BlockNumber block = pages.firstBlock(); block < pages.endBlock(); ++block) {
    if (pages_.dirty().has(block)) continue;
    follower_.note({block, true});
    const bool follows = trail_->writers.note(block, reader_->privatePages()) && follower_.isInStep();
    if (follows && pages_.mappedIn(block) != 0) toCopy_.emplace_back(block, pages_.mappedIn(block));
  }
}

// Called under the lock. A guest's own first write to a shared page costs several times as much, since KVM
// must fault twice. So a guest is better off if its fault is `held` until this is done.
void Guest::copyAhead(std::optional<PageNumber> held) {
  if (toCopy_.empty()) return;
  const auto copy = [blocks = std::exchange(toCopy_, {}), trail = trail_, own = reader_->privatePages(),
                     resume = held ? resumerOf(*held) : nullptr] {
    for (const auto& [block, mapped] : blocks) own->copy(block, mapped & trail->writers.pagesIn(block));
    if (resume) resume({});
  };
  try {
    engine_.ahead.post(copy);
  } catch (const std::system_error&) {
    if (held) wake(*held);
  }
}

}  // namespace vmfork
