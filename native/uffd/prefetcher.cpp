#include "uffd/prefetcher.hpp"

namespace vmfork {
namespace {

// A guest that discards what it has read can fault faster than guesses are filled, and for ever.
constexpr size_t kMaxGuesses = 65536;

}  // namespace

void Prefetcher::noteFault(PageNumber page, Fill planned) {
  if (readAhead_.size() + replay_.size() > kMaxGuesses) dropGuesses();
  if (planned.pages.endBlock() - planned.pages.firstBlock() > 1) guess(planned);
  walker_.step(page, planned, replay_);
}

void Prefetcher::guess(Fill fill) {
  if (fill.pages.count > 0 && readAhead_.size() <= kMaxGuesses) readAhead_.push_back(fill);
}

void Prefetcher::expectWrites(PageRange pages) {
  if (pages.count == 0) return;
  writes_ = pages;
  guess({pages, true, Fill::Source::Private});
}

PageRange Prefetcher::nextPages() {
  const PageRange pages = nextQueue().front().pages;
  return pages.within(PageRange::ofBlocks(pages.firstBlock()));
}

Prefetcher::Guess Prefetcher::takeGuess() {
  std::deque<Fill>& queue = nextQueue();
  const Guess guess{{nextPages(), queue.front().forWriting, queue.front().source}, &queue == &replay_};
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
// its page goes to the end of the queue, and it then finds the rest filled. In shared memory that goes for
// read-ahead too, since each of those faults would cost a private page.
bool Prefetcher::holdsBack(PageNumber page) {
  // Read-ahead and replay overlap.
  while (hasGuesses() && pages_.absentOf(nextPages()) == 0) takeGuess();
  if (!hasGuesses() || !nextPages().contains(page)) return false;
  if (replay_.empty() && readAhead_.front().source == Fill::Source::Private) return false;
  // Filling the page of an earlier one has woken it.
  if (held_ && !pages_.isPresent(*held_)) return false;
  held_ = page;
  const bool isReplaying = !replay_.empty();
  const Fill own = takeGuess().fill;
  (isReplaying ? replay_ : readAhead_).push_back(own);
  if (isReplaying) walker_.hasten(replay_);
  return true;
}

}  // namespace vmfork
