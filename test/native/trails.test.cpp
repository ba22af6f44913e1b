#include <gtest/gtest.h>

#include "uffd/fault-trail.hpp"

namespace vmfork::test {
namespace {

constexpr uint32_t kFillPages = 256;
constexpr uint32_t kSweptPages = 65536;

Fill sweepFrom(PageNumber page) {
  return {{page, kFillPages}};
}

// A trail of a sweep that faulted every `stride` pages.
std::shared_ptr<FaultTrail> sweptTrail(uint32_t stride) {
  auto trail = std::make_shared<FaultTrail>();
  TrailWalker first(trail);
  std::deque<Fill> ahead;
  for (PageNumber page = 0; page < kSweptPages; page += stride) first.step(page, sweepFrom(page), ahead);
  EXPECT_TRUE(ahead.empty());
  return trail;
}

// The first sibling kept behind its read-ahead, or overtook it on every block, or now and then.
class Trails : public testing::TestWithParam<uint32_t> {};
INSTANTIATE_TEST_SUITE_P(Stride, Trails, testing::Values(kFillPages, kBlockPages, 5 * kBlockPages),
                         testing::PrintToStringParamName());

TEST_P(Trails, ASweepIsReplayedWhereverItsFaultsFall) {
  for (const PageNumber start : {0U, kBlockPages, 63 * kBlockPages}) {
    TrailWalker sibling(sweptTrail(GetParam()));
    uint32_t faults = 0;
    for (PageNumber page = start; page < kSweptPages; ++faults) {
      std::deque<Fill> ahead;
      sibling.step(page, sweepFrom(page), ahead);
      page += kFillPages;
      for (const Fill& fill : ahead) {
        ASSERT_LE(fill.pages.first, page);
        page = std::max(page, fill.pages.end());
      }
    }
    EXPECT_LE(faults, kSweptPages / kFillPages / 10) << "from page " << start;
  }
}

TEST_P(Trails, HasteningGivesEachPageOnceAndStopsAtTheEnd) {
  TrailWalker sibling(sweptTrail(GetParam()));
  std::deque<Fill> ahead;
  for (int round = 0; round < 100; ++round) sibling.hasten(ahead);
  PageNumber next = 0;
  for (const Fill& fill : ahead) {
    ASSERT_EQ(fill.pages.first, next);
    next = fill.pages.end();
  }
  EXPECT_EQ(next, (kSweptPages - 1) / GetParam() * GetParam() + kFillPages);
}

TEST_P(Trails, ALoneTouchInsideASweepStartsNoReplay) {
  TrailWalker sibling(sweptTrail(GetParam()));
  std::deque<Fill> ahead;
  for (PageNumber page = 3; page < kSweptPages; page += kFillPages) sibling.step(page, {{page, 1}}, ahead);
  EXPECT_TRUE(ahead.empty());
}

TEST(Trail, IsNotReplayedToTheGuestThatRecordsIt) {
  TrailWalker first(std::make_shared<FaultTrail>());
  std::deque<Fill> ahead;
  // Two sweeps run side by side, and each overtakes its read-ahead.
  for (PageNumber page = 0; page < 4 * kFillPages; page += kBlockPages) {
    for (const PageNumber at : {page, kSweptPages + page}) first.step(at, sweepFrom(at), ahead);
  }
  EXPECT_TRUE(ahead.empty());
}

}  // namespace
}  // namespace vmfork::test
