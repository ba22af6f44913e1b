#include "firecracker/pause.hpp"

#include <filesystem>
#include <fstream>
#include <future>

#include "support/fake-firecracker.hpp"
#include "support/guests.hpp"

namespace vmfork::test {
namespace {

using namespace std::chrono_literals;

class Pauses : public EngineTest {
 protected:
  void SetUp() override {
    EngineTest::SetUp();
    if (IsSkipped()) return;
    parent = start(image, original);
    parent->write(10, random.pages(200));
    plan.pause = "pause\n";
    plan.snapshot = "snapshot\n";
    plan.resume = "resume\n";
    plan.timeout = plan.snapshotTimeout = kPatience;
    plan.disks = {{disk, copy}};
    plan.guest = parent->guest;
    plan.layerDirectory = scratch.directory();
  }

  void begin() {
    running = std::async(std::launch::async,
                         [this] { return runPause(engine, firecracker.api(), plan, cancelled); });
  }

  void beginAndSave() {
    begin();
    firecracker.answer("pause");
    firecracker.answer("snapshot");
  }

  bool isFrozen() {
    return eventually([&] { return parent->guest->counters().captures.get() == 1; });
  }

  // Gives the error's code, or the request that was refused and why. A failure must leave no trace.
  std::string failure() {
    PauseResult result;
    const std::string code = codeOf([&] { result = running.get(); });
    EXPECT_FALSE(result.image);
    EXPECT_FALSE(std::filesystem::exists(copy));
    held.reset();
    parent->write(5, random.pages(10));
    EXPECT_TRUE(drainsTo(freeze(*parent), parent->expected));
    return result.refusal ? result.refusal->request + (": " + result.refusal->reply.body) : code;
  }

  const std::string disk = scratch.newFile(random.pages(3));
  const std::string copy = scratch.newPath();
  std::unique_ptr<Machine> parent;
  PausePlan plan;
  Cancelled cancelled = false;
  FakeFirecracker firecracker{scratch.newPath(), engine.isStopping};
  std::future<PauseResult> running;
  Scheduler::Token held = engine.scheduler.hold();
};

TEST_F(Pauses, MemoryAndDisksAreTakenAfterTheSnapshotAndBeforeTheResume) {
  begin();
  firecracker.answer("pause");
  parent->write(0, random.pages(20));
  const Bytes diskBytes = random.pages(3);
  std::ofstream(disk).write(reinterpret_cast<const char*>(diskBytes.data()), std::ssize(diskBytes));
  const Bytes memory = parent->expected;
  firecracker.answer("snapshot");
  EXPECT_EQ(firecracker.next(), "resume");
  parent->write(0, random.pages(kImagePages));
  std::filesystem::resize_file(disk, 0);
  firecracker.send(httpReply(204));

  const PauseResult result = running.get();
  ASSERT_FALSE(result.refusal);
  held.reset();
  EXPECT_TRUE(drainsTo(result.image, memory));
  EXPECT_TRUE(sameBytes(readFile(copy), diskBytes));
  EXPECT_EQ(result.disks.size(), 1U);
  EXPECT_TRUE(firecracker.isQuiet());
}

TEST_F(Pauses, ASnapshotThatIsMeantToBeRefusedNeedsAllOfItsWords) {
  plan.refusalWords = {"memory", "os error 21"};
  for (const auto& [status, body] : {std::pair{400, "memory: os error 28"}, {200, "memory: os error 21"}}) {
    begin();
    firecracker.answer("pause");
    firecracker.answer("snapshot", status, body);
    firecracker.answer("resume");
    EXPECT_EQ(failure(), std::string("snapshot: ") + body);
  }
  begin();
  firecracker.answer("pause");
  firecracker.answer("snapshot", 400, "memory: os error 21");
  firecracker.answer("resume");
  EXPECT_TRUE(running.get().image);
}

TEST_F(Pauses, ARefusedPauseIsFollowedByAResume) {
  begin();
  firecracker.answer("pause", 400, "one vCPU is stuck");
  firecracker.answer("snapshot");
  firecracker.answer("resume");
  EXPECT_EQ(failure(), "pause: one vCPU is stuck");
}

TEST_F(Pauses, AVmThatIsToStayPausedIsResumedOnlyAfterAFailure) {
  plan.staysPaused = true;
  begin();
  firecracker.answer("pause");
  firecracker.answer("snapshot", 400, "full");
  firecracker.answer("resume");
  EXPECT_EQ(failure(), "snapshot: full");
  beginAndSave();
  EXPECT_TRUE(running.get().image);
  EXPECT_TRUE(firecracker.isQuiet());
}

TEST_F(Pauses, AVmThatWasPausedIsNeverResumed) {
  plan.resume = "";
  begin();
  firecracker.answer("pause");
  firecracker.answer("snapshot", 400, "full");
  EXPECT_EQ(failure(), "snapshot: full");
  EXPECT_TRUE(firecracker.isQuiet());
}

TEST_F(Pauses, ARefusedResumeGetsOneMoreTry) {
  beginAndSave();
  firecracker.answer("resume", 400, "busy");
  firecracker.answer("resume", 400, "still busy");
  EXPECT_EQ(failure(), "resume: still busy");
  beginAndSave();
  firecracker.answer("resume", 400, "busy");
  firecracker.answer("resume");
  EXPECT_TRUE(running.get().image);
}

TEST_F(Pauses, TheCallerHearsOfTheFirstFailureAndAFailedResumeIsReported) {
  plan.timeout = 10ms;
  begin();
  firecracker.answer("pause");
  firecracker.answer("snapshot", 400, "full");
  EXPECT_EQ(failure(), "snapshot: full");
  EXPECT_EQ(firecracker.next(), "resume");
  EXPECT_EQ(reports.all(), std::vector<std::string>{"resuming a VM after a failed capture"});
}

TEST_F(Pauses, AHungFirecrackerFindsAResumeBehindThePause) {
  plan.snapshotTimeout = 10ms;
  begin();
  EXPECT_EQ(failure(), "TIMEOUT");
  for (const char* request : {"pause", "snapshot", "resume"}) EXPECT_EQ(firecracker.next(), request);
}

TEST_F(Pauses, AnUnansweredResumeTimesOut) {
  plan.timeout = 10ms;
  beginAndSave();
  EXPECT_EQ(failure(), "TIMEOUT");
  EXPECT_EQ(firecracker.next(), "resume");
}

TEST_F(Pauses, AnUnreadableReplyIsFollowedByAResume) {
  begin();
  firecracker.answer("pause");
  firecracker.answer("snapshot", 999);
  EXPECT_EQ(failure(), "FIRECRACKER_API");
  ASSERT_FALSE(firecracker.isQuiet());
  EXPECT_EQ(firecracker.next(), "resume");
}

TEST_F(Pauses, AFirecrackerThatExitsLeavesNoFile) {
  begin();
  firecracker.answer("pause");
  firecracker.exit();
  EXPECT_EQ(failure(), "FIRECRACKER_EXITED");
}

TEST_F(Pauses, ADiskThatCannotBeCopiedFailsBeforeThePauseAndSparesAFileInTheWay) {
  const std::string taken = scratch.newFile(original);
  plan.disks.push_back({disk, taken});
  begin();
  EXPECT_EQ(failure(), "SYSTEM_ERROR");
  EXPECT_TRUE(firecracker.isQuiet());
  EXPECT_TRUE(sameBytes(readFile(taken), original));
}

TEST_F(Pauses, AFailedFreezeIsFollowedByAResume) {
  GuestOptions options;
  options.tracksWrites = false;
  const auto untracked = start(image, original, options);
  plan.guest = untracked->guest;
  beginAndSave();
  firecracker.answer("resume");
  EXPECT_EQ(failure(), "LIVE_UNAVAILABLE");
}

TEST_F(Pauses, CancellingBeforehandSendsNothing) {
  cancelled = true;
  begin();
  EXPECT_EQ(failure(), "ABORTED");
  EXPECT_TRUE(firecracker.isQuiet());
}

TEST_F(Pauses, CancellingDuringTheSnapshotIsFollowedByAResume) {
  begin();
  firecracker.answer("pause");
  cancelled = true;
  firecracker.answer("snapshot");
  firecracker.answer("resume");
  EXPECT_EQ(failure(), "ABORTED");
}

TEST_F(Pauses, AGuestThatMayDiscardIsResumedOnlyAfterItsDrain) {
  plan.waitsForDrain = true;
  beginAndSave();
  EXPECT_TRUE(isFrozen());
  std::this_thread::sleep_for(30ms);
  EXPECT_TRUE(firecracker.isQuiet());
  held.reset();
  firecracker.answer("resume");
  EXPECT_TRUE(running.get().image->map());
}

TEST_F(Pauses, CancellingEndsTheWaitForADrain) {
  plan.waitsForDrain = true;
  beginAndSave();
  EXPECT_TRUE(isFrozen());
  cancelled = true;
  firecracker.answer("resume");
  EXPECT_EQ(failure(), "ABORTED");
}

TEST_F(Pauses, ADrainThatStandsStillTimesOut) {
  plan.waitsForDrain = true;
  plan.snapshotTimeout = 30ms;
  // These are there beforehand, so that only the drain can be late.
  firecracker.send(httpReply(204) + httpReply(204) + httpReply(204));
  begin();
  EXPECT_EQ(running.wait_for(kPatience), std::future_status::ready);
  EXPECT_EQ(failure(), "TIMEOUT");
  for (const char* request : {"pause", "snapshot", "resume"}) EXPECT_EQ(firecracker.next(), request);
}

TEST_F(Pauses, AFailedDrainIsFollowedByAResume) {
  plan.waitsForDrain = true;
  plan.layerDirectory = scratch.newPath();
  held.reset();
  beginAndSave();
  firecracker.answer("resume");
  EXPECT_EQ(failure(), "SYSTEM_ERROR");
}

}  // namespace
}  // namespace vmfork::test
