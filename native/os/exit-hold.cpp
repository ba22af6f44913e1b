#include "os/exit-hold.hpp"

#include "os/tracee.hpp"

namespace vmfork {
namespace {

// No descriptor tells of a stop, and a wait for one could not be ended. So a signal is this late at most.
constexpr auto kPeekPeriod = std::chrono::milliseconds(5);
// A thread's tracees are let go a moment after it can be joined.
constexpr auto kHandOverTime = std::chrono::milliseconds(200);

void seizeBy(const Process& process, Clock::time_point deadline) {
  for (;; std::this_thread::sleep_for(std::chrono::microseconds(50))) {
    try {
      return seize(process, PTRACE_O_TRACEEXIT);
    } catch (const Error&) {
      if (Clock::now() >= deadline || process.hasExited()) throw;
    }
  }
}

}  // namespace

ExitHold::~ExitHold() {
  if (thread_.joinable()) thread_.join();
}

ExitHold::Token ExitHold::count(size_t& counter, Token alongside) {
  std::unique_lock lock(mutex_);
  ++counter;
  lock.unlock();
  return {this, [self = shared_from_this(), &counter, alongside = std::move(alongside)](void*) {
            const std::lock_guard relock(self->mutex_);
            --counter;
            self->changed_.notify_one();
          }};
}

ExitHold::Token ExitHold::keep(Token prepared) {
  return prepared ? count(keepers_, std::move(prepared)) : nullptr;
}

ExitHold::Token ExitHold::prepare() {
  const std::lock_guard turn(prepareMutex_);
  Token token = count(tokens_, nullptr);
  if (const std::lock_guard lock(mutex_); isTracing_) return token;

  const bool followsAnother = thread_.joinable();
  if (followsAnother) thread_.join();
  std::promise<void> seized;
  std::future<void> outcome = seized.get_future();
  thread_ = std::thread(
      [this, seized = std::move(seized), followsAnother]() mutable { trace(seized, followsAnother); });
  try {
    outcome.get();
  } catch (...) {
    thread_.join();
    throw;
  }
  return token;
}

void ExitHold::abandon() {
  const std::lock_guard lock(mutex_);
  isAbandoned_ = true;
  changed_.notify_one();
}

void ExitHold::trace(std::promise<void>& seized, bool followsAnother) {
  nameThread("vmfork-hold");
  try {
    seizeBy(*process_, Clock::now() + (followsAnother ? kHandOverTime : Clock::duration()));
  } catch (...) {
    return seized.set_exception(std::current_exception());
  }
  std::unique_lock lock(mutex_);
  isTracing_ = true;
  seized.set_value();
  while (!changed_.wait_for(lock, kPeekPeriod, [this] { return !isWanted(); })) {
    lock.unlock();
    if (!hasEnded_) passOnStop();
    lock.lock();
  }
  isTracing_ = false;
}

void ExitHold::passOnStop() {
  const std::optional<TraceStop> stop = peekStop(*process_, false);
  if (!stop) return;
  if (stop->event == PTRACE_EVENT_EXIT) {
    hasEnded_ = true;
    return onEnded_();
  }
  // Any event with another signal than SIGTRAP is a stop of the whole process, which must last.
  const bool staysStopped = !stop->isSignal() && stop->signal != SIGTRAP;
  const long signal = stop->isSignal() ? stop->signal : 0;
  ::ptrace(staysStopped ? PTRACE_LISTEN : PTRACE_CONT, process_->pid(), 0L, signal);
}

}  // namespace vmfork
