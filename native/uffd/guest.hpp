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
  std::string whyNotShared;                // if it was meant to be
};

// A process whose memory is served from an image. It lives until that process ends or is closed.
// guest-faults.cpp serves its faults, guest-sharing.cpp fills it from shared pages, guest-siblings.cpp has it
// follow its siblings, guest-capture.cpp freezes it, and guest-calls.cpp keeps its frozen memory from its own
// system calls.
class Guest : public std::enable_shared_from_this<Guest> {
 public:
  static std::shared_ptr<Guest> start(Engine& engine, std::shared_ptr<Process> process, Userfault userfault,
                                      Layout layout, ImagePtr image, const GuestOptions& options,
                                      std::optional<GuestReader::Shared> shared = {});

  pid_t pid() const { return process_->pid(); }
  // Empty if it can be frozen.
  const std::string& whyUntracked() const { return whyUntracked_; }
  bool isShared() const { return share_ != nullptr; }
  // Null unless its memory is shared, and still there.
  SharedPagesPtr sharedPages() const { return sharedPages_.lock(); }
  const std::string& whyNotShared() const { return whyNotShared_; }
  // Empty if its discards wait until what they take has been set aside.
  const std::string& whyUnguarded() const { return process_->whyNoNotifier(); }
  const GuestCounters& counters() const { return counters_; }
  const SetAsideAccount& setAside() const { return *account_; }
  // Decided when the process has gone, with the failure for which we killed it, if any.
  Outcome& closed() { return closed_; }

  // Shortens a coming freeze. The guest may be running.
  void protectAhead();
  // Around the guest's listing of its free memory, which later captures then hold as zeros.
  void startListing();
  void markFree(std::span<const PageRange> ranges);
  // For a freeze whose memory must stay readable should the guest end. It throws where that cannot be done.
  ExitHold::Token prepareHold();
  // The guest must be paused. With a hold, the capture outlives it.
  ImagePtr freeze(LayerTarget target, ExitHold::Token hold = {});
  // Lets it end without waiting for its drains, which then fail.
  void abandonCaptures() { exitHold_->abandon(); }
  // Kills it, and returns whether its memory could still be read. It throws if a reap would go unnoticed.
  bool tryEnding();
  // Kills the process.
  void close(const Outcome::Failure& failure = {});

 private:
  // A write or a discard that found no room for the old bytes is tried again after this long.
  static constexpr auto kRoomDelay = std::chrono::milliseconds(1);

  Guest(Engine& engine, std::shared_ptr<Process> process, Userfault userfault, Layout layout, ImagePtr image,
        const GuestOptions& options, std::optional<GuestReader::Shared> shared);
  std::string startTracking(bool wanted, bool isShared) const;
  void unwatch() const;
  void finish();

  bool serve();
  bool serveEvents();
  void serveWrite(PageNumber page);
  void serveMissing(PageNumber page, bool forWriting);
  bool fillAround(PageNumber page, Fill planned);
  bool fill(Fill request, bool isForFault);
  void prefetch();
  void wake(PageNumber page) const;
  Outcome::Listener resumerOf(PageNumber page);
  std::unique_lock<std::mutex> lockForFault();

  bool claimHeld(PageRange pages, bool queuesChanged);
  void stockAhead(PageNumber page, Fill planned);
  void mapHeld(PageRange window, PageNumber faulting);
  bool mapOffered(Fill request, bool isForFault);
  void remap(PageNumber page);
  PageRange spareTripwire(PageNumber page, PageRange range);

  bool letsSiblingLead(PageNumber page, bool isWrite);
  void stopWaitingForSiblings();
  void followSiblings(BlockUse fault);
  void noteWrites(PageRange pages);
  void copyAhead(std::optional<PageNumber> held);

  void watchCalls();
  bool answer(const Notifier::Call& call);
  void setAside(PageRange range);

  void protectInSlices(std::optional<GuestPages::Tick> dueBy);
  void scheduleProtection(GuestPages::Tick due);
  void protectCooledBlocks();
  ImagePtr capture(const ImagePtr& below, LayerTarget target, ExitHold::Token hold);

  Engine& engine_;
  const std::shared_ptr<Process> process_;
  const Userfault userfault_;
  const Layout layout_;
  const uint32_t fillPages_;
  const bool protectsAhead_;
  const std::string whyUntracked_;
  const std::string whyNotShared_;
  const std::shared_ptr<SetAsideAccount> account_;
  const std::weak_ptr<SharedPages> sharedPages_;
  const std::shared_ptr<FaultTrail> trail_;
  Share* const share_;  // null unless its memory is shared; the fault watch keeps it alive
  std::shared_ptr<ExitHold> exitHold_;
  GuestCounters counters_;
  Outcome closed_;
  ParkedFaults parked_;

  std::mutex mutex_;
  std::atomic<bool> faultWaits_ = false;
  std::shared_ptr<GuestReader> reader_;  // null once it has gone
  CaptureChain captures_;
  GuestPages pages_;
  std::optional<GuestPages::Tick> protectionDue_;
  bool hasBegunCapture_ = false;

  // Only the thread whose turn it is to serve faults uses these.
  Prefetcher prefetcher_;
  BlockFollower follower_;
  std::vector<std::pair<BlockNumber, PageMask>> toCopy_;  // with the pages that are mapped
  BusyPoll busyPoll_;

  // Never held together with mutex_, so that closing does not wait for a fault or a freeze.
  std::mutex lifeMutex_;
  Poller::WatchId faultWatch_ = 0;
  Outcome::Failure failure_;
  std::atomic<bool> closing_ = false;
};

}  // namespace vmfork
