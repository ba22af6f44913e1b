#include <sys/eventfd.h>

#include <future>
#include <list>

#include "support/guests.hpp"

namespace vmfork::test {
namespace {

using namespace std::chrono_literals;
using Blocks = std::vector<SetAsideAccount::Block>;

Blocks takeAll(const std::shared_ptr<SetAsideBudget>& budget) {
  const auto account = std::make_shared<SetAsideAccount>(budget);
  Blocks blocks;
  while (auto block = account->take()) blocks.push_back(std::move(block));
  return blocks;
}

bool isResident(std::byte* block) {
  std::array<unsigned char, kBlockPages> pages{};
  check(::mincore(block, kBlockBytes, pages.data()), "mincore");
  return std::ranges::any_of(pages, [](unsigned char page) { return (page & 1) != 0; });
}

TEST(Accounts, EachTakesHalfOfWhatIsLeftAndAllTogetherNoMoreThanTheBudget) {
  const auto budget = std::make_shared<SetAsideBudget>(16 * kBlockBytes + 100);
  std::vector<Blocks> taken;
  std::set<std::byte*> distinct;
  for (const size_t expected : {8, 4, 2, 1, 1, 0}) {
    EXPECT_EQ(taken.emplace_back(takeAll(budget)).size(), expected);
    for (const auto& block : taken.back()) distinct.insert(block.get());
  }
  EXPECT_EQ(distinct.size(), 16U);
  taken.clear();
  EXPECT_EQ(budget->usage().bytes, 0U);
  EXPECT_EQ(budget->usage().peakBytes, 16 * kBlockBytes);
  EXPECT_EQ(takeAll(budget).size(), 8U);
}

TEST(Accounts, AFreedBlockGoesBackToTheKernel) {
  const auto budget = std::make_shared<SetAsideBudget>(4 * kBlockBytes);
  Blocks blocks = takeAll(budget);
  std::byte* bytes = blocks.at(0).get();
  std::memset(bytes, 1, kBlockBytes);
  ASSERT_TRUE(isResident(bytes));
  blocks.clear();
  EXPECT_FALSE(isResident(bytes));
}

class Budget : public EngineTest {
 protected:
  // All of its memory is dirty.
  std::unique_ptr<Machine> startParent(uint32_t budgetBlocks) {
    if (!budget) budget = std::make_shared<SetAsideBudget>(budgetBlocks * kBlockBytes);
    GuestOptions options;
    options.budget = budget;
    auto machine = start(image, original, options);
    machine->write(0, random.pages(kImagePages));
    return machine;
  }

  std::future<void> startRewriting(Machine& machine) {
    return std::async(std::launch::async,
                      [&machine, bytes = random.pages(kImagePages)] { machine.write(0, bytes); });
  }

  bool delaysReach(uint64_t count) {
    return eventually([&] { return budget->usage().refusals == count; });
  }

  bool empties() {
    return eventually([&] { return budget->usage().bytes == 0; });
  }

  std::shared_ptr<SetAsideBudget> budget;
};

TEST_F(Budget, AWriteBeyondItWaitsForTheDrainAndThenGoesAhead) {
  const auto parent = startParent(8);
  Scheduler::Token held = engine.scheduler.hold();
  const ImagePtr capture = freeze(*parent);
  const Bytes frozen = parent->expected;
  EXPECT_FALSE(parent->guest->setAside().isPressed());
  auto rewriting = startRewriting(*parent);
  EXPECT_TRUE(delaysReach(1));
  EXPECT_EQ(rewriting.wait_for(30ms), std::future_status::timeout);
  EXPECT_EQ(budget->usage().refusals, 1U);
  EXPECT_EQ(budget->usage().bytes, 4 * kBlockBytes);
  EXPECT_TRUE(parent->guest->setAside().isPressed());

  // Neither the parent's other vCPUs nor its children wait.
  EXPECT_TRUE(sameBytes(parent->process.vcpus[1].read({kLowPages, 9}), slice(frozen, {kLowPages, 9})));
  EXPECT_TRUE(start(capture, frozen)->reads(kEveryPage));

  held.reset();
  rewriting.get();
  EXPECT_TRUE(drainsTo(capture, frozen));
  EXPECT_TRUE(parent->reads(kEveryPage));
  EXPECT_TRUE(empties());
  EXPECT_EQ(budget->usage().peakBytes, 4 * kBlockBytes);
}

TEST_F(Budget, AGuestThatHasSpentItsPartDelaysNoOther) {
  const auto greedy = startParent(8);
  const auto modest = startParent(8);
  Scheduler::Token held = engine.scheduler.hold();
  const std::array captures{freeze(*greedy), freeze(*modest)};
  auto rewriting = startRewriting(*greedy);
  EXPECT_TRUE(delaysReach(1));
  modest->write(0, random.pages(2 * kBlockPages));
  EXPECT_EQ(budget->usage().refusals, 1U);
  held.reset();
  rewriting.get();
}

TEST_F(Budget, DroppingTheCaptureFreesItsBlocksAndTheWrite) {
  const auto parent = startParent(8);
  const Scheduler::Token held = engine.scheduler.hold();
  ImagePtr capture = freeze(*parent);
  auto rewriting = startRewriting(*parent);
  EXPECT_TRUE(delaysReach(1));
  capture.reset();
  rewriting.get();
  EXPECT_TRUE(empties());
  EXPECT_TRUE(parent->reads(kEveryPage));
}

TEST_F(Budget, AGuestThatIsKilledWhileItWaitsLeavesNothingSetAside) {
  const auto parent = startParent(8);
  Scheduler::Token held = engine.scheduler.hold();
  const ImagePtr capture = freeze(*parent);
  auto rewriting = startRewriting(*parent);
  EXPECT_TRUE(delaysReach(1));
  parent->guest->close();
  EXPECT_EQ(codeOf([&] { rewriting.get(); }), "GUEST_GONE");
  held.reset();
  EXPECT_EQ(await(capture->settled()), "PARENT_LOST");
  EXPECT_TRUE(empties());
}

TEST_F(Budget, VcpusThatWaitForOnePageShareOneTimer) {
  const auto parent = startParent(0);
  Scheduler::Token held = engine.scheduler.hold();
  const ImagePtr capture = freeze(*parent);
  const Counter& faults = parent->guest->counters().writeFaults;
  const int64_t before = faults.get();
  const Clock::time_point start = Clock::now();
  std::vector<std::future<void>> writes;
  for (const Vcpu& vcpu : parent->process.vcpus) {
    writes.push_back(std::async(std::launch::async, [&vcpu] { vcpu.write(0, filled(1, 7)); }));
  }
  EXPECT_TRUE(eventually([&] { return faults.get() - before > 1000; }));
  // That timer takes a millisecond, so load can only lower the count.
  const int64_t counted = faults.get() - before;
  EXPECT_LE(counted, kVcpus * ((Clock::now() - start) / 1ms + 2));
  held.reset();
  for (auto& write : writes) write.get();
}

TEST_F(Budget, TwoFaultsOnADiscardedPageFailNoCaptureWhenThereIsNoRoom) {
  const auto parent = startParent(0);
  parent->discard({5, 1});
  Scheduler::Token held = engine.scheduler.hold();
  const ImagePtr capture = freeze(*parent);
  const Bytes frozen = parent->expected;

  // While every fault thread is kept busy the faults pile up, and are then read together.
  const auto freed = std::make_shared<Outcome>();
  for (int thread = 0; thread < 16; ++thread) {
    const auto ready = std::make_shared<Descriptor>(::eventfd(1, EFD_CLOEXEC));
    engine.poller.watchOnce(ready->get(), [ready, freed] { await(*freed); });
  }
  std::vector<std::future<Bytes>> reads;
  for (const Vcpu& vcpu : parent->process.vcpus) {
    reads.push_back(std::async(std::launch::async, [&vcpu] { return vcpu.read({5, 1}); }));
  }
  std::this_thread::sleep_for(100ms);
  freed->decide({});
  for (auto& read : reads) EXPECT_TRUE(sameBytes(read.get(), zeroPages(1)));

  held.reset();
  parent->write(5, random.pages(1));
  EXPECT_TRUE(drainsTo(capture, frozen));
  EXPECT_TRUE(drainsTo(freeze(*parent), parent->expected));
}

class Budgets : public Budget, public testing::WithParamInterface<uint32_t> {};
INSTANTIATE_TEST_SUITE_P(Blocks, Budgets, testing::Values(0, 1, 6), testing::PrintToStringParamName());

TEST_P(Budgets, GuestsThatWriteAndFreezeWithoutRestKeepEveryInstant) {
  const std::array parents{startParent(GetParam()), startParent(GetParam()), startParent(GetParam())};
  const auto churn = [this](Machine* parent, uint32_t number) {
    Random own(seedOf(number));
    std::vector<std::pair<ImagePtr, Bytes>> captures;
    for (int round = 0; round < 12; ++round) {
      captures.emplace_back(freeze(*parent), parent->expected);
      if (own.oneIn(4)) captures.pop_back();
      const PageRange range = own.range(kImagePages, 300);
      parent->write(range.first, own.pages(range.count));
    }
    for (const auto& [capture, expected] : captures) EXPECT_TRUE(drainsTo(capture, expected));
    EXPECT_TRUE(parent->reads(kEveryPage));
  };
  std::list<std::future<void>> runs;
  for (const auto& parent : parents)
    runs.push_back(std::async(std::launch::async, churn, parent.get(), runs.size()));
  for (auto& run : runs) run.get();
  EXPECT_LE(budget->usage().peakBytes, GetParam() * kBlockBytes);
  EXPECT_TRUE(empties());
}

}  // namespace
}  // namespace vmfork::test
