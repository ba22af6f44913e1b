#include <future>

#include "support/layers.hpp"
#include "uffd/engine.hpp"

namespace vmfork::test {
namespace {

using namespace std::chrono_literals;
using Next = Job::Next;

class ScriptedJob : public Job {
 public:
  explicit ScriptedJob(std::function<Next()> step) : step_(std::move(step)) {}
  Next step() override { return step_(); }

 private:
  std::function<Next()> step_;
};

JobGroupPtr newGroup() {
  return std::make_shared<JobGroup>();
}

class Scheduling : public testing::Test {
 protected:
  void TearDown() override {
    lastThreadFreed.decide({});
    ended.decide({});
    scheduler.stop();
  }

  void add(std::function<Next()> step, JobGroupPtr group = newGroup(), JobGroupPtr after = nullptr) {
    scheduler.add(std::make_unique<ScriptedJob>(std::move(step)), std::move(group), std::move(after));
  }

  // A job that logs its letter at each step.
  void addLogging(char letter, int steps, JobGroupPtr group = newGroup(), JobGroupPtr after = nullptr) {
    const auto step = [this, letter, steps]() mutable {
      const std::lock_guard lock(mutex);
      letters += letter;
      return --steps > 0 ? Next::Step : Next::Done;
    };
    add(step, std::move(group), std::move(after));
  }

  std::string log() {
    const std::lock_guard lock(mutex);
    return letters;
  }

  bool logReaches(size_t length) {
    return eventually([&] { return log().size() == length; });
  }

  // Keeps every thread inside a step. One goes on at `lastThreadFreed`, so the order of later steps is exact.
  bool occupyThreads() {
    for (unsigned thread = 0; thread < threads; ++thread) {
      add([this, thread] {
        ++occupied;
        await(thread == 0 ? lastThreadFreed : ended);
        return Next::Done;
      });
    }
    return eventually([&] { return occupied == threads; });
  }

  const unsigned threads = std::max(cpuCount(), 2U);
  std::atomic<unsigned> occupied = 0;
  Outcome lastThreadFreed;
  Outcome ended;
  std::mutex mutex;
  std::string letters;
  Reports reports;
  Scheduler scheduler{reports.reporter};
};

TEST_F(Scheduling, JobsRunSideBySideOnEveryCpu) {
  EXPECT_TRUE(occupyThreads());
}

TEST_F(Scheduling, JobsTakeTurns) {
  ASSERT_TRUE(occupyThreads());
  addLogging('a', 4);
  addLogging('b', 1);
  addLogging('c', 2);
  lastThreadFreed.decide({});
  ASSERT_TRUE(logReaches(7));
  EXPECT_EQ(log(), "abcacaa");
}

TEST_F(Scheduling, AHurriedJobGoesFirstButStarvesNobody) {
  ASSERT_TRUE(occupyThreads());
  const JobGroupPtr urgent = newGroup();
  urgent->standBack(1h);
  addLogging('a', 30);
  addLogging('b', 30);
  addLogging('H', 30, urgent);
  const Scheduler::Token haste = scheduler.hurry({urgent});
  lastThreadFreed.decide({});
  ASSERT_TRUE(logReaches(90));
  const std::string meanwhile = log().substr(0, log().rfind('H'));
  for (const char other : {'a', 'b'}) {
    EXPECT_GE(std::ranges::count(meanwhile, other), 4) << meanwhile;
    EXPECT_LE(std::ranges::count(meanwhile, other), 6) << meanwhile;
  }
}

TEST_F(Scheduling, HasteEndsWithItsToken) {
  ASSERT_TRUE(occupyThreads());
  const JobGroupPtr group = newGroup();
  addLogging('a', 3);
  addLogging('b', 3, group);
  scheduler.hurry({group}).reset();
  lastThreadFreed.decide({});
  ASSERT_TRUE(logReaches(6));
  EXPECT_EQ(log(), "ababab");
}

TEST_F(Scheduling, AJobStandsBackButNotForEver) {
  const JobGroupPtr group = newGroup();
  const Clock::time_point start = Clock::now();
  group->standBack(1h);
  addLogging('a', 1, group);
  ASSERT_TRUE(logReaches(1));
  EXPECT_GE(Clock::now() - start, 100ms);
}

TEST_F(Scheduling, AJobStandsBackLongerForGuestsThatFillTheCpus) {
  const JobGroupPtr group = newGroup();
  for (unsigned guest = 0; guest < cpuCount(); ++guest) group->standBackAnew(1h);
  addLogging('a', 1, group);
  std::this_thread::sleep_for(600ms);
  EXPECT_EQ(log(), "");
  const Scheduler::Token haste = scheduler.hurry({group});
  EXPECT_TRUE(logReaches(1));
}

TEST_F(Scheduling, AJobThatMustTryAgainDoesNotSpinEvenWhenHurried) {
  const JobGroupPtr group = newGroup();
  const Scheduler::Token haste = scheduler.hurry({group});
  const Clock::time_point start = Clock::now();
  add([tries = 0]() mutable { return ++tries < 6 ? Next::RetrySoon : Next::Done; }, group);
  addLogging('a', 1, newGroup(), group);
  ASSERT_TRUE(logReaches(1));
  EXPECT_GE(Clock::now() - start, 50ms);
  EXPECT_EQ(group->steps(), 1U);
}

TEST_F(Scheduling, AJobWaitsForEveryJobOfTheGroupBeforeIt) {
  const JobGroupPtr lower = newGroup();
  const JobGroupPtr upper = newGroup();
  const Scheduler::Token haste = scheduler.hurry({upper});
  {
    const Scheduler::Token held = scheduler.hold();
    addLogging('u', 2, upper, lower);
    addLogging('l', 2, lower);
    addLogging('l', 3, lower);
  }
  ASSERT_TRUE(logReaches(7));
  EXPECT_EQ(log(), "llllluu");
}

TEST_F(Scheduling, AHoldWaitsForTheStepUnderWayAndThenAllowsOnlySingleSteps) {
  add([this] {
    ++occupied;
    await(lastThreadFreed);
    return Next::Done;
  });
  ASSERT_TRUE(eventually([&] { return occupied == 1; }));
  auto holding = std::async(std::launch::async, [&] { return scheduler.hold(); });
  EXPECT_EQ(holding.wait_for(30ms), std::future_status::timeout);
  lastThreadFreed.decide({});
  Scheduler::Token held = holding.get();

  const JobGroupPtr group = newGroup();
  const Scheduler::Token haste = scheduler.hurry({group});
  addLogging('a', 3, group);
  addLogging('b', 1);
  std::this_thread::sleep_for(30ms);
  EXPECT_EQ(log(), "");
  scheduler.stepEach();
  EXPECT_EQ(log(), "ab");
  held.reset();
  EXPECT_TRUE(logReaches(4));
}

TEST_F(Scheduling, StoppingDropsUnfinishedJobsAndLaterOnes) {
  const auto owned = std::make_shared<int>();
  add([owned] { return Next::Step; });
  scheduler.stop();
  add([owned] { return Next::Step; });
  EXPECT_EQ(owned.use_count(), 1);
}

TEST_F(Scheduling, NoJobIsForgottenAndNoGroupRunsTwiceAtOnce) {
  struct Chain {
    JobGroupPtr group = newGroup();
    std::atomic<bool> isRunning = false;
  };
  std::array<Chain, 6> chains;
  std::atomic<int> unfinished = 0;
  Random random(seedOf(1));
  for (int round = 0; round < 300 && !HasFailure(); ++round) {
    std::vector<Scheduler::Token> tokens;
    for (uint32_t jobs = 1 + random.below(5); jobs > 0; --jobs) {
      const uint32_t index = random.below(chains.size());
      Chain& chain = chains[index];
      const auto step = [&chain, &unfinished, steps = random.below(4)]() mutable {
        EXPECT_FALSE(chain.isRunning.exchange(true));
        std::this_thread::sleep_for(20us);
        chain.isRunning = false;
        if (steps-- > 0) return Next::Step;
        --unfinished;
        return Next::Done;
      };
      if (random.oneIn(4)) chain.group->standBack(300us);
      if (random.oneIn(4)) tokens.push_back(scheduler.hurry({chain.group}));
      if (random.oneIn(8)) tokens.push_back(scheduler.hold());
      ++unfinished;
      add(step, chain.group, index > 0 && random.oneIn(2) ? chains[index - 1].group : nullptr);
    }
    tokens.clear();
    EXPECT_TRUE(eventually([&] { return unfinished == 0; })) << "round " << round;
  }
  scheduler.stop();
}

}  // namespace
}  // namespace vmfork::test
