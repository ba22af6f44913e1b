#pragma once

#include <future>

#include "os/process.hpp"
#include "os/threads.hpp"

namespace vmfork {

// Keeps the address space of a process that ends, by stopping its main thread on the way out. A thread of
// ours traces it while any token lives. That thread lets go by ending, since a detach would need a stop.
class ExitHold : public std::enable_shared_from_this<ExitHold> {
 public:
  using Token = std::shared_ptr<void>;

  // `onEnded` runs on that thread when the process has come to the stop. It must not throw, nor own a token.
  ExitHold(std::shared_ptr<Process> process, const Cancelled& isStopping, Task onEnded)
      : process_(std::move(process)), isStopping_(isStopping), onEnded_(std::move(onEnded)) {}
  ExitHold(const ExitHold&) = delete;
  ExitHold& operator=(const ExitHold&) = delete;
  ~ExitHold();

  // Starts to trace it, which takes a moment, or throws. That alone does not keep a process that has ended.
  Token prepare();
  // Given the result of `prepare`, this does.
  Token keep(Token prepared);
  bool hasEnded() const { return hasEnded_; }
  // Lets the process go, whatever tokens there are and will be.
  void abandon();

 private:
  void trace(std::promise<void>& seized, bool followsAnother);
  Token count(size_t& counter, Token alongside);
  void passOnStop();
  bool isWanted() const { return (hasEnded_ ? keepers_ : tokens_) > 0 && !isAbandoned_ && !isStopping_; }

  const std::shared_ptr<Process> process_;
  const Cancelled& isStopping_;
  const Task onEnded_;
  std::atomic<bool> hasEnded_ = false;

  std::mutex prepareMutex_;  // guards the thread, and comes before the other
  std::thread thread_;
  std::mutex mutex_;
  std::condition_variable changed_;
  size_t tokens_ = 0;
  size_t keepers_ = 0;
  bool isTracing_ = false;
  bool isAbandoned_ = false;
};

}  // namespace vmfork
