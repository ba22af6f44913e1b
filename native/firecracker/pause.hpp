#pragma once

#include "firecracker/api-connection.hpp"
#include "uffd/guest.hpp"

namespace vmfork {

// All that one capture does while its VM stands still, decided beforehand so that it waits for no JavaScript.
struct PausePlan {
  struct Disk {
    std::string from;
    std::string to;  // a new file
  };
  // A byte that has the disk server seal a drive before its next write.
  struct Seal {
    std::shared_ptr<const File> flags;
    uint64_t offset = 0;
  };

  // Encoded requests. A VM that was paused already has no `resume`.
  std::string pause;
  std::string snapshot;
  std::string resume;
  // If there are any, the snapshot is meant to be refused, with all of these in the reply.
  std::vector<std::string> refusalWords;
  Clock::duration timeout{};
  Clock::duration snapshotTimeout{};  // also for a drain that makes no progress
  // It is still resumed after a failure.
  bool staysPaused = false;

  std::vector<Disk> disks;
  std::vector<Seal> seals;
  // Null if the snapshot holds the memory.
  std::shared_ptr<Guest> guest;
  std::string layerDirectory;
  bool waitsForDrain = false;
};

struct PauseResult {
  struct Disk {
    std::optional<uint64_t> copiedBytes;  // nothing for a reflink
    Clock::duration time{};
  };
  // The caller knows how to explain Firecracker's texts.
  struct Refusal {
    const char* request;  // its name in the plan
    ApiReply reply;
  };

  // After a refusal, nothing else is set, and the VM has been resumed if it could be.
  std::optional<Refusal> refusal;
  ImagePtr image;
  // Why the image would not outlive the guest, if so.
  std::string whyNotHeld;
  std::vector<Disk> disks;
  Clock::duration prepareTime{};
  Clock::duration pauseTime{};
};

// Pauses, saves the vmstate, seals or clones the disks, freezes the memory and resumes. A failure leaves no
// file. Cancelling takes effect between requests, since Firecracker cannot resume in the middle of one.
PauseResult runPause(Engine& engine, ApiConnection& api, const PausePlan& plan, const Cancelled& cancelled);

}  // namespace vmfork
