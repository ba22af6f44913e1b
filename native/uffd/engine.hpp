#pragma once

#include "os/background-worker.hpp"
#include "os/poller.hpp"
#include "os/process.hpp"
#include "pages/layer.hpp"

namespace vmfork {

// The threads and tables that all guests of one JavaScript environment share.
struct Engine {
  ~Engine() { stop(); }

  // Processes go first, since a thread may be waiting inside one's memory.
  void stop() {
    processes.killAll();
    urgent.stop();
    // Before the timers, which lower the shields of the processes that were just killed.
    beaters.stop();
    general.stop();
    bulk.stop();
    protector.stop();
    background.stop();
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

  // How long drains stand back for a parent that resumes, a child that loads, and a guest that faults.
  static constexpr auto kResumeTime = std::chrono::milliseconds(5);
  static constexpr auto kLoadTime = std::chrono::milliseconds(30);
  static constexpr auto kFaultTime = std::chrono::milliseconds(10);

  ProcessTable processes;
  LayerCache layers;
  Timers timers;
  BackgroundWorker background{timers};
  TaskPool urgent{"vmfork-urgent", 8};  // a fork is waiting for these
  TaskPool beaters{"vmfork-beat", 4};
  TaskPool general{"vmfork-general", 4};
  TaskPool bulk{"vmfork-bulk", 2};  // these read or write a whole image
  TaskPool protector{"vmfork-protect", 1};
  TaskPool janitor{"vmfork-janitor", 1};
  // More than the cores of a small host, since a thread may be waiting for a disk.
  Poller poller{std::clamp(std::thread::hardware_concurrency(), 4U, 16U)};
};

}  // namespace vmfork
