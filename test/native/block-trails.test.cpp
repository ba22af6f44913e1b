#include <gtest/gtest.h>

#include <array>
#include <set>

#include "uffd/block-trail.hpp"

namespace vmfork::test {
namespace {

constexpr uint32_t kUses = 2000;

BlockUse useAt(uint32_t index) {
  return {index * 7 % kUses, index % 3 == 0};
}

// A guest that faults on every use that it was not told of.
struct Sibling {
  explicit Sibling(BlockTrail& trail) : follower(&trail) {}

  void use(BlockUse wanted) {
    if (told.contains({wanted.block, wanted.isWrite})) return;
    ++faults;
    for (const BlockUse next : follower.follow(wanted)) told.emplace(next.block, next.isWrite);
  }

  BlockFollower follower;
  std::set<std::pair<BlockNumber, bool>> told;
  uint32_t faults = 0;
};

TEST(BlockTrails, ALaterSiblingTakesFewFaults) {
  BlockTrail trail;
  Sibling first(trail), second(trail);
  for (Sibling* sibling : {&first, &second}) {
    for (uint32_t index = 0; index < kUses; ++index) sibling->use(useAt(index));
  }
  EXPECT_EQ(first.faults, kUses);
  EXPECT_LE(second.faults, kUses / 100);
}

TEST(BlockTrails, SiblingsThatTakeTurnsInFrontShareTheFaults) {
  constexpr uint32_t kTurn = 50;
  BlockTrail trail;
  std::array siblings{Sibling(trail), Sibling(trail)};
  for (uint32_t start = 0; start < kUses; start += kTurn) {
    for (const uint32_t place : {0U, 1U}) {
      Sibling& sibling = siblings.at((start / kTurn + place) % 2);
      for (uint32_t index = start; index < start + kTurn; ++index) sibling.use(useAt(index));
    }
  }
  EXPECT_LE(siblings[0].faults + siblings[1].faults, kUses + kUses / 20);
}

TEST(BlockTrails, ASiblingThatGoesItsOwnWayIsToldLittle) {
  BlockTrail trail;
  Sibling first(trail), stray(trail);
  for (uint32_t index = 0; index < kUses; ++index) first.use(useAt(index));
  for (uint32_t index = 0; index < 3; ++index) stray.use(useAt(index));
  for (BlockNumber block = kUses; block < 2 * kUses; ++block) stray.use({block, true});
  EXPECT_LE(stray.told.size(), 8U);
}

TEST(BlockTrails, AFullTrailTakesNoMore) {
  BlockTrail trail;
  BlockFollower first(&trail), second(&trail);
  for (BlockNumber block = 0; block < 70000; ++block) first.note({block, false});
  EXPECT_FALSE(second.follow({60000, false}).empty());
  EXPECT_TRUE(second.follow({69000, false}).empty());
}

}  // namespace
}  // namespace vmfork::test
