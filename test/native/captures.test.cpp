#include "pages/image-files.hpp"
#include "support/guests.hpp"

namespace vmfork::test {
namespace {

class Captures : public EngineTest {
 protected:
  void SetUp() override {
    EngineTest::SetUp();
    if (IsSkipped()) return;
    parent = start(image, original);
    parent->write(kLowPages - 20, random.pages(40));
  }

  std::unique_ptr<Machine> parent;
};

TEST_F(Captures, EachOfTwoOverlappingOnesKeepsItsInstant) {
  Scheduler::Token held = engine.scheduler.hold();
  const ImagePtr first = freeze(*parent);
  const Bytes atFirst = parent->expected;
  parent->write(kLowPages - 30, random.pages(20));
  const ImagePtr second = freeze(*parent);
  const Bytes atSecond = parent->expected;
  parent->write(0, random.pages(kImagePages));

  EXPECT_TRUE(start(first, atFirst)->reads(kEveryPage));
  EXPECT_TRUE(start(second, atSecond)->reads(kEveryPage));
  EXPECT_FALSE(first->map());
  held.reset();
  EXPECT_TRUE(drainsTo(second, atSecond));
  EXPECT_TRUE(drainsTo(first, atFirst));
  EXPECT_TRUE(parent->reads(kEveryPage));
}

TEST_F(Captures, ANamedLayerHoldsOnlyTheChangesAndReopens) {
  parent->write(3, zeroPages(1));
  ASSERT_TRUE(parent->reads(kEveryPage));
  const std::string path = scratch.newPath();
  ASSERT_TRUE(drainsTo(parent->guest->freeze(LayerTarget::named(path)), parent->expected));
  LayerCache cache;
  EXPECT_EQ(cache.open(path, LayerCache::Accept::OwnLayer)->storedPages(), 40U);
  EXPECT_TRUE(
      sameBytes(contentsOf(*openImage(cache, {scratch.newFile(original), path}, false)), parent->expected));
}

TEST_F(Captures, TheNextHoldsTheWritesOfOneThatFailed) {
  const ImagePtr failed = parent->guest->freeze(LayerTarget::unnamed(scratch.newPath()));
  EXPECT_NE(await(failed->settled()), "none");
  parent->write(0, random.pages(1));
  EXPECT_TRUE(drainsTo(freeze(*parent), parent->expected));
}

TEST_F(Captures, TheNextHoldsTheWritesOfOneThatWasDropped) {
  const std::string path = scratch.newPath();
  {
    const Scheduler::Token held = engine.scheduler.hold();
    parent->guest->freeze(LayerTarget::named(path));
    EXPECT_TRUE(eventually([&] { return ::access(path.c_str(), F_OK) != 0; }));
  }
  EXPECT_TRUE(drainsTo(freeze(*parent), parent->expected));
}

TEST_F(Captures, ADiscardBeforeTheDrainFailsTheCaptureAndNotTheParent) {
  Scheduler::Token held = engine.scheduler.hold();
  const ImagePtr capture = freeze(*parent);
  parent->discard({kLowPages, 1});
  ASSERT_TRUE(parent->reads(kEveryPage));
  held.reset();
  EXPECT_EQ(await(capture->settled()), "CAPTURE_FAILED");
  EXPECT_TRUE(drainsTo(freeze(*parent), parent->expected));
}

TEST_F(Captures, AChildOfAParentThatDiesBeforeTheDrainIsKilledAndReadsNothingWrong) {
  Scheduler::Token held = engine.scheduler.hold();
  const ImagePtr capture = freeze(*parent);
  const auto child = start(capture, parent->expected);
  parent->process.kill();
  ASSERT_EQ(await(parent->guest->closed()), "none");
  EXPECT_EQ(codeOf([&] { child->reads({kLowPages, 1}); }), "GUEST_GONE");
  EXPECT_EQ(await(child->guest->closed()), "PARENT_LOST");
  held.reset();
  EXPECT_EQ(await(capture->settled()), "PARENT_LOST");
  EXPECT_EQ(codeOf([&] { freeze(*parent); }), "PARENT_LOST");
}

TEST_F(Captures, AnUntrackedGuestRefusesToFreeze) {
  GuestOptions options;
  options.tracksWrites = false;
  const auto machine = start(image, original, options);
  machine->write(1, random.pages(2));
  EXPECT_EQ(codeOf([&] { freeze(*machine); }), "LIVE_UNAVAILABLE");
  EXPECT_TRUE(machine->reads(kEveryPage));
}

TEST_F(Captures, WritesThatRaceWithProtectionAndDrainsAreAllKept) {
  // Large enough for protecting ahead to be worth it.
  constexpr uint32_t kPages = 4096;
  const auto machine = start(std::make_shared<Image>(std::make_shared<PageMap>(kPages)), zeroPages(kPages));
  std::vector<std::pair<ImagePtr, Bytes>> captures;
  for (int round = 0; round < 4; ++round) {
    const auto touchEveryBlock = [&] {
      for (PageNumber page = 0; page < kPages; page += kBlockPages) {
        machine->writeAt(bytesIn(page) + random.below(kBlockBytes - 8), random.bytes(8));
      }
    };
    touchEveryBlock();
    std::jthread protector([&] { machine->guest->protectAhead(); });
    touchEveryBlock();
    protector.join();
    captures.emplace_back(freeze(*machine), machine->expected);
  }
  for (const auto& [capture, expected] : captures) EXPECT_TRUE(drainsTo(capture, expected));
}

// Random steps over a family of guests and their captures, each of which has a plain array beside it.
class Model : public EngineTest, public testing::WithParamInterface<uint32_t> {
 protected:
  struct Capture {
    ImagePtr image;
    Bytes expected;
  };

  void step() {
    Machine& machine = *machines[random.below(machines.size())];
    const uint32_t roll = random.below(100);
    const PageRange range = random.range(kImagePages, random.oneIn(5) ? 200 : 6);
    if (roll < 20) {
      machine.write(range.first, random.oneIn(4) ? zeroPages(range.count) : random.pages(range.count));
    } else if (roll < 40) {
      machine.writeAt(random.below(original.size() - 16), random.bytes(16));
    } else if (roll < 55) {
      ASSERT_TRUE(machine.reads(range));
    } else if (roll < 70) {
      capture(machine);
    } else if (roll < 76) {
      fork();
    } else if (roll < 83) {
      const Capture& chosen = captures[random.below(captures.size())];
      ASSERT_TRUE(sameBytes(contentsOf(*chosen.image), chosen.expected));
    } else if (roll < 91) {
      if (held) return held.reset();
      held = engine.scheduler.hold();
    } else if (roll < 94) {
      // Nobody holds this one, so it is cancelled unless its drain is quicker.
      machine.guest->protectAhead();
      freeze(machine);
    } else if (roll < 99) {
      drainAll();
      // This takes over from any cancelled capture, which the discard could otherwise fail.
      ASSERT_TRUE(drainsTo(freeze(machine), machine.expected));
      machine.discard(range);
    } else {
      // Lets the timers protect what was written.
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
  }

  void capture(Machine& machine) {
    const bool named = random.oneIn(4);
    const ImagePtr frozen =
        named ? machine.guest->freeze(LayerTarget::named(scratch.newPath())) : freeze(machine);
    captures.push_back({frozen, machine.expected});
    if (captures.size() > 6) captures.erase(captures.begin() + random.below(captures.size()));
  }

  void fork() {
    const Capture& from = captures[random.below(captures.size())];
    GuestOptions options;
    options.fillPages = std::array{0, 0, 1, 64}[random.below(4)];
    options.protectsAhead = !random.oneIn(3);
    options.trail = trail;
    machines.push_back(start(from.image, from.expected, options));
    if (machines.size() <= 4) return;
    drainAll();
    const auto victim = machines.begin() + random.below(machines.size());
    // A capture that only a child still holds may not have drained yet.
    ASSERT_TRUE(drainsTo(freeze(**victim), (*victim)->expected));
    machines.erase(victim);
  }

  void drainAll() {
    held.reset();
    for (const Capture& each : captures) {
      const Scheduler::Token haste = each.image->hurry(engine.scheduler);
      ASSERT_EQ(await(each.image->settled()), "none");
    }
  }

  const std::shared_ptr<FaultTrail> trail = std::make_shared<FaultTrail>();
  std::vector<std::unique_ptr<Machine>> machines;
  std::vector<Capture> captures{{image, original}};
  Scheduler::Token held;
};
INSTANTIATE_TEST_SUITE_P(Seeds, Model, testing::Range(0U, 4U));

TEST_P(Model, EveryGuestAndCaptureMatchesItsArray) {
  random = Random(seedOf(GetParam()));
  machines.push_back(start(image, original));
  for (int count = 0; count < 400 && !HasFailure(); ++count) {
    SCOPED_TRACE("step " + std::to_string(count));
    step();
  }
  for (const auto& machine : machines) EXPECT_TRUE(machine->reads(kEveryPage));
  held.reset();
  for (const Capture& each : captures) EXPECT_TRUE(drainsTo(each.image, each.expected));
}

}  // namespace
}  // namespace vmfork::test
