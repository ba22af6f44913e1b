#include "uffd/prefetcher.hpp"

namespace vmfork {
namespace {

// A guest that discards what it has read can fault faster than guesses are filled, and for ever.
constexpr size_t kMaxGuesses = 65536;

}  // namespace

void Prefetcher::noteFault(PageNumber page, Fill planned) {
  if (readAhead_.size() + replay_.size() > kMaxGuesses) dropGuesses();
  if (planned.pages.endBlock() - planned.pages.firstBlock() > 1) readAhead_.push_back(planned);
  walker_.step(page, planned, replay_);
}

PageRange Prefetcher::nextPages() {
  const PageRange pages = nextQueue().front().pages;
  return pages.within(PageRange::ofBlocks(pages.firstBlock()));
}

Prefetcher::Guess Prefetcher::takeGuess() {
  std::deque<Fill>& queue = nextQueue();
  const Guess guess{{nextPages(), queue.front().forWriting}, &queue == &replay_};
  PageRange& rest = queue.front().pages;
  rest = {guess.fill.pages.end(), rest.count - guess.fill.pages.count};
  if (rest.count == 0) queue.pop_front();
  return guess;
}

void Prefetcher::dropGuesses() {
  readAhead_.clear();
  replay_.clear();
}

// A guest that has caught up with a replay would fault again on every block. It gets no further by that, so
// its page goes to the end of the queue, and it then finds the rest filled.
bool Prefetcher::holdsBack(PageNumber page) {
  // Read-ahead and replay overlap.
  while (hasGuesses() && pages_.absentOf(nextPages()) == 0) takeGuess();
  if (replay_.empty() || !nextPages().contains(page)) return false;
  // Filling the page of an earlier one has woken it.
  if (held_ && !pages_.isPresent(*held_)) return false;
  held_ = page;
  replay_.push_back(takeGuess().fill);
  walker_.hasten(replay_);
  return true;
}

}  // namespace vmfork
