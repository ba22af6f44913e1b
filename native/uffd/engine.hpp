#pragma once

#include "os/cpu-shield.hpp"
#include "os/idle-queue.hpp"
#include "os/poller.hpp"
#include "os/process.hpp"
#include "os/scheduler.hpp"
#include "pages/layer.hpp"
#include "uffd/set-aside.hpp"

namespace vmfork {

// The threads and tables that all guests of one JavaScript environment share. Work of different lengths has
// different pools, so that nothing short waits behind something long. docs/architecture.md lists them.
struct Engine {
  explicit Engine(Reporter reporter = [](const char*, const Error&) {}) : report(std::move(reporter)) {}
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() { stop(); }

  // Processes go first, since a thread may be waiting inside one's memory.
  void stop() {
    isStopping = true;
    processes.killAll();
    shields.stop();
    for (TaskPool* pool : {&pauses, &requests, &ahead, &starts, &general, &copies, &bulk, &protector})
      pool->stop();
    scheduler.stop();
    poller.stop();
    timers.stop();
    janitor.stop();
    processes.killAll();
  }

  // Freeing a large file takes the kernel a while, so last references are dropped on another thread.
  void dispose(std::shared_ptr<const void> object) noexcept {
    try {
      janitor.post([kept = std::move(object)] {});
    } catch (...) {  // NOLINT(bugprone-empty-catch): with no thread to be had, it is dropped here
    }
  }

  // Answers the calls that wait for a child's notifier, if it has one, for as long as any can come.
  void serveCalls(const std::shared_ptr<Notifier>& notifier) {
    if (!notifier) return;
    poller.watch(notifier->fd(), [this, notifier] {
      try {
        return notifier->serve();
      } catch (...) {
        report("answering a system call of Firecracker's", currentError());
        return true;
      }
    });
  }

  // For guests that are given none. It takes address space, so it is made on first use.
  std::shared_ptr<SetAsideBudget> defaultBudget() {
    const std::lock_guard lock(budgetMutex_);
    if (!budget_) budget_ = std::make_shared<SetAsideBudget>(SetAsideBudget::kDefaultBytes);
    return budget_;
  }

  // How long a drain stands back for its parent that resumes, a child that loads, and a child that faults.
  static constexpr auto kResumeTime = std::chrono::milliseconds(5);
  static constexpr auto kLoadTime = std::chrono::milliseconds(30);
  static constexpr auto kFaultTime = std::chrono::milliseconds(10);

  const Reporter report;
  Cancelled isStopping = false;
  ProcessTable processes;
  LayerCache layers;
  Timers timers;
  Scheduler scheduler{report};
  CpuShields shields{timers};
  // These two wait for Firecracker, which may hang, so each VM can have a thread.
  TaskPool pauses{"vmfork-pause", 4096};
  TaskPool requests{"vmfork-request", 4096};
  // It can wait for a fault of the guest that it works for.
  TaskPool ahead{"vmfork-ahead", 4096};
  TaskPool starts{"vmfork-start", 8};
  TaskPool general{"vmfork-general", 8};
  TaskPool copies{"vmfork-copy", 8};
  TaskPool bulk{"vmfork-bulk", 8};  // these read or write a whole image
  TaskPool protector{"vmfork-protect", cpuCount()};
  TaskPool janitor{"vmfork-janitor", 1};
  // More than the cores of a small host, since a thread may be waiting for a disk.
  Poller poller{std::clamp(cpuCount(), 4U, 16U)};
  IdleQueue idle{poller, timers};

 private:
  std::mutex budgetMutex_;
  std::shared_ptr<SetAsideBudget> budget_;
};

}  // namespace vmfork
