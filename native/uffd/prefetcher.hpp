#pragma once

#include "uffd/fault-trail.hpp"

namespace vmfork {

// Guesses which pages a guest wants next: the rest of a sweep, and what an earlier sibling needed. It fills
// nothing itself, so a wrong guess costs time and memory but never a wrong byte. One thread uses it at a
// time.
class Prefetcher {
 public:
  // It lies within one block.
  struct Guess {
    Fill fill;
    bool isReplay = false;
  };

  Prefetcher(const GuestPages& pages, std::shared_ptr<FaultTrail> trail)
      : pages_(pages), walker_(std::move(trail)) {}

  // Notes a fault whose own block has been filled, and the whole fill that was planned for it.
  void noteFault(PageNumber page, Fill planned);
  void guess(Fill fill);
  // Guesses that a guest with shared memory goes on writing through these pages, which end in a tripwire.
  void expectWrites(PageRange pages);
  bool expectsWriteTo(PageNumber page) const { return writes_.contains(page); }
  PageMask tripwireIn(BlockNumber block) const { return block + 1 == writes_.endBlock() ? kTripwire : 0; }
  bool hasGuesses() const { return !readAhead_.empty() || !replay_.empty(); }
  Guess takeGuess();
  void dropGuesses();

  // Whether this fault should wait until the guesses are filled. Called under the guest's lock.
  bool holdsBack(PageNumber page);
  bool isHolding() const { return held_.has_value(); }
  // The page of that fault, which the caller must wake.
  std::optional<PageNumber> takeHeld() { return std::exchange(held_, std::nullopt); }

 private:
  std::deque<Fill>& nextQueue() { return readAhead_.empty() ? replay_ : readAhead_; }
  PageRange nextPages();

  const GuestPages& pages_;
  TrailWalker walker_;
  std::deque<Fill> readAhead_;
  std::deque<Fill> replay_;
  std::optional<PageNumber> held_;
  PageRange writes_;
};

}  // namespace vmfork
