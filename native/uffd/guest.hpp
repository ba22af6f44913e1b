#pragma once

#include "os/busy-poll.hpp"
#include "uffd/engine.hpp"
#include "uffd/parked-faults.hpp"
#include "uffd/prefetcher.hpp"

namespace vmfork {

struct GuestOptions {
  uint32_t fillPages = 0;  // zero adapts
  bool tracksWrites = true;
  bool protectsAhead = true;
  std::shared_ptr<FaultTrail> trail;
  std::shared_ptr<SetAsideBudget> budget;  // null takes the engine's
};

// A process whose memory is served from an image. It lives until that process ends or is closed.
// guest-faults.cpp serves its faults, and guest-capture.cpp freezes it.
class Guest : public std::enable_shared_from_this<Guest> {
 public:
  static std::shared_ptr<Guest> start(Engine& engine, std::shared_ptr<Process> process, Userfault userfault,
                                      Layout layout, ImagePtr image, const GuestOptions& options);

  pid_t pid() const { return process_->pid(); }
  // Empty if it can be frozen.
  const std::string& whyUntracked() const { return whyUntracked_; }
  const GuestCounters& counters() const { return counters_; }
  const SetAsideAccount& setAside() const { return *account_; }
  // Decided when the process has gone, with the failure for which we killed it, if any.
  Outcome& closed() { return closed_; }

  // Shortens a coming freeze. The guest may be running.
  void protectAhead();
  // The guest must be paused.
  ImagePtr freeze(LayerTarget target);
  // Kills the process.
  void close(const Outcome::Failure& failure = {});

 private:
  Guest(Engine& engine, std::shared_ptr<Process> process, Userfault userfault, Layout layout, ImagePtr image,
        const GuestOptions& options);
  std::string startTracking(bool wanted) const;
  void finish();

  bool serve();
  bool serveEvents();
  void serveWrite(PageNumber page);
  void serveMissing(PageNumber page, bool forWriting);
  bool fillAround(PageNumber page, Fill planned);
  bool fill(Fill request);
  void prefetch();
  void wake(PageNumber page) const;
  Outcome::Listener resumerOf(PageNumber page);
  std::unique_lock<std::mutex> lockForFault();

  void protectInSlices(std::optional<GuestPages::Tick> dueBy);
  void scheduleProtection(GuestPages::Tick due);
  void protectCooledBlocks();
  ImagePtr capture(ImagePtr below, LayerTarget target);

  Engine& engine_;
  const std::shared_ptr<Process> process_;
  const Userfault userfault_;
  const Layout layout_;
  const uint32_t fillPages_;
  const bool protectsAhead_;
  const std::string whyUntracked_;
  const std::shared_ptr<SetAsideAccount> account_;
  GuestCounters counters_;
  Outcome closed_;
  ParkedFaults parked_;

  std::mutex mutex_;
  std::atomic<bool> faultWaits_ = false;
  CaptureChain captures_;
  GuestPages pages_;
  std::optional<GuestPages::Tick> protectionDue_;

  // Only the thread whose turn it is to serve faults uses these.
  Prefetcher prefetcher_;
  BusyPoll busyPoll_;

  // Never held together with mutex_, so that closing does not wait for a fault or a freeze.
  std::mutex lifeMutex_;
  Poller::WatchId faultWatch_ = 0;
  Outcome::Failure failure_;
  std::atomic<bool> closing_ = false;
};

}  // namespace vmfork
