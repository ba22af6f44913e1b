#include "firecracker/pause.hpp"

#include <array>
#include <list>

namespace vmfork {
namespace {

constexpr auto kLookPeriod = std::chrono::milliseconds(10);

// Both files are opened before the pause, so a shortage of descriptors cannot strike inside it.
struct OpenDisk {
  explicit OpenDisk(const PausePlan::Disk& disk)
      : source(File::openForReading(disk.from)), target(File::create(disk.to)) {}
  OpenDisk(const OpenDisk&) = delete;
  OpenDisk& operator=(const OpenDisk&) = delete;
  ~OpenDisk() {
    if (!isKept) ::unlink(target.name().c_str());
  }

  const File source;
  const File target;
  bool isKept = false;
};

bool isSuccess(const ApiReply& reply) {
  return reply.status < 300;
}

class Pause {
 public:
  Pause(Engine& engine, ApiConnection& api, const PausePlan& plan, const Cancelled& cancelled)
      : engine_(engine), api_(api), plan_(plan), cancelled_(cancelled) {}

  PauseResult run() {
    const Clock::time_point start = Clock::now();
    prepare();
    const Clock::time_point paused = Clock::now();
    std::optional<PauseResult::Refusal> refusal = pauseAndSnapshot();
    try {
      if (!refusal) capture();
    } catch (...) {
      resumeAfterFailure();
      throw;
    }
    if (refusal) {
      resumeAfterFailure();
    } else if (!plan_.staysPaused) {
      refusal = resume();
    }
    if (refusal) return {.refusal = std::move(refusal), .image = {}, .whyNotHeld = {}, .disks = {}};
    result_.prepareTime = paused - start;
    result_.pauseTime = Clock::now() - paused;
    for (OpenDisk& disk : disks_) disk.isKept = true;
    return std::move(result_);
  }

 private:
  void prepare() {
    for (const PausePlan::Disk& disk : plan_.disks) {
      // Firecracker fsyncs every drive inside the pause, and this leaves it little to do.
      disks_.emplace_back(disk).source.sync();
    }
    if (plan_.guest && !plan_.waitsForDrain) prepareHold();
    if (plan_.guest) plan_.guest->protectAhead();
    throwIfCancelled();
  }

  void prepareHold() {
    try {
      hold_ = plan_.guest->prepareHold();
    } catch (...) {
      result_.whyNotHeld = currentError().what();
    }
  }

  std::optional<PauseResult::Refusal> pauseAndSnapshot() {
    const std::array requests{plan_.pause, plan_.snapshot};
    const std::vector<ApiReply> replies = api_.exchange(requests, plan_.snapshotTimeout, plan_.resume);
    if (!isSuccess(replies[0])) return {{"pause", replies[0]}};
    const ApiReply& saved = replies[1];
    const auto isInReply = [&](const std::string& words) {
      return saved.body.find(words) != std::string::npos;
    };
    const bool isSaved = plan_.refusalWords.empty()
                             ? isSuccess(saved)
                             : !isSuccess(saved) && std::ranges::all_of(plan_.refusalWords, isInReply);
    if (isSaved) return std::nullopt;
    return {{"snapshot", saved}};
  }

  // Saving the vmstate writes to guest memory, so the freeze comes after it.
  void capture() {
    throwIfCancelled();
    for (const auto& [flags, offset] : plan_.seals) flags->writeAt(offset, std::array{std::byte{1}});
    for (const OpenDisk& disk : disks_) {
      const Clock::time_point start = Clock::now();
      const std::optional<uint64_t> copiedBytes = disk.source.cloneInto(disk.target, cancelled_);
      result_.disks.push_back({copiedBytes, Clock::now() - start});
    }
    if (plan_.guest)
      result_.image = plan_.guest->freeze(LayerTarget::unnamed(plan_.layerDirectory), std::move(hold_));
    if (result_.image && plan_.waitsForDrain) waitForDrain(*result_.image);
    throwIfCancelled();
  }

  // How long a drain takes depends on the guest and the disk, so the deadline is for one that stands still.
  void waitForDrain(Image& image) const {
    const Scheduler::Token haste = image.hurry(engine_.scheduler);
    uint64_t progress = image.progress();
    auto deadline = Clock::now() + plan_.snapshotTimeout;
    while (!image.settled().waitFor(kLookPeriod)) {
      throwIfCancelled();
      if (const uint64_t now = image.progress(); std::exchange(progress, now) != now) {
        deadline = Clock::now() + plan_.snapshotTimeout;
      } else if (Clock::now() > deadline) {
        throw Error("TIMEOUT", "Writing the guest's memory to " + plan_.layerDirectory +
                                   " has stalled. Check that file system, and the limit on open files.");
      }
    }
    image.requireMap();
  }

  // A parent that stayed paused would be harmed, so a refusal gets a second try.
  std::optional<PauseResult::Refusal> resume() {
    if (plan_.resume.empty()) return std::nullopt;
    const auto ask = [this] { return api_.exchange({&plan_.resume, 1}, plan_.timeout).front(); };
    ApiReply reply = ask();
    if (!isSuccess(reply)) reply = ask();
    if (isSuccess(reply)) return std::nullopt;
    return {{"resume", std::move(reply)}};
  }

  // The caller hears of the first failure, so this one is reported.
  void resumeAfterFailure() {
    try {
      if (const auto refusal = resume()) throw Error("FIRECRACKER_API", refusal->reply.body);
    } catch (...) {
      engine_.report("resuming a VM after a failed capture", currentError());
    }
  }

  void throwIfCancelled() const {
    if (cancelled_ || engine_.isStopping) throw aborted();
  }

  Engine& engine_;
  ApiConnection& api_;
  const PausePlan& plan_;
  const Cancelled& cancelled_;
  std::list<OpenDisk> disks_;
  ExitHold::Token hold_;
  PauseResult result_;
};

}  // namespace

PauseResult runPause(Engine& engine, ApiConnection& api, const PausePlan& plan, const Cancelled& cancelled) {
  return Pause(engine, api, plan, cancelled).run();
}

}  // namespace vmfork
