#include <set>

#include "pages/compaction.hpp"
#include "pages/image-files.hpp"
#include "support/layers.hpp"

namespace vmfork::test {
namespace {

constexpr uint32_t kPages = 2 * PageMap::kLeafPages + 37;

// A stack of layers that grows at random, beside a plain array.
class Stack : public testing::Test {
 protected:
  // Gives a layer that brings the map up to the array.
  LayerPtr change(uint32_t longest) {
    std::vector<PageRange> ranges(1 + random.below(3));
    for (PageRange& range : ranges) {
      range = random.range(kPages, longest);
      overwrite(memory, bytesIn(range.first),
                random.oneIn(3) ? zeroPages(range.count) : random.pages(range.count));
    }
    return writeLayer(File::createInMemory("layer"), memory, ranges);
  }

  void push(const LayerPtr& layer) { map = map->with({&layer, 1}); }

  ImagePtr capture(const ImagePtr& below, const LayerPtr& layer, LayerTarget target) {
    return Image::capture(below, sourceOf(PageMap(kPages).with({&layer, 1}), false), std::move(target),
                          scheduler);
  }
  LayerTarget unnamed() const { return LayerTarget::unnamed(scratch.directory()); }

  Scratch scratch;
  Random random{seedOf(1)};
  Bytes memory = zeroPages(kPages);
  PageMapPtr map = std::make_shared<PageMap>(kPages);
  Cancelled cancelled = false;
  Reports reports;
  Scheduler scheduler{reports.reporter};
};

TEST_F(Stack, EveryMapKeepsItsBytesAsLayersAreAdded) {
  std::vector<std::pair<PageMapPtr, Bytes>> history{{map, memory}};
  for (int round = 0; round < 20; ++round) {
    const std::array layers{change(300), change(20)};
    map = map->with(layers);
    history.emplace_back(map, memory);
  }
  for (const auto& [old, bytes] : history) {
    ASSERT_TRUE(sameBytes(contentsOf(*old), bytes));
    const PageRange part = random.range(kPages, 300);
    ASSERT_TRUE(sameBytes(contentsOf(*old, part), slice(bytes, part)));
  }
}

TEST_F(Stack, AMapCountsWhatShowsOfEachLayerAndLetsGoOfHiddenOnes) {
  std::vector<std::weak_ptr<const Layer>> added;
  for (int round = 0; round < 40; ++round) {
    const LayerPtr layer = change(200);
    added.push_back(layer);
    push(layer);
    std::map<const Layer*, uint32_t> located;
    std::map<const Layer*, uint32_t> counted;
    for (PageNumber page = 0; page < kPages; ++page) ++located[map->locate(page).layer];
    located.erase(nullptr);
    for (const PageMap::Use& use : map->layers()) counted[use.layer.get()] = use.visiblePages;
    ASSERT_EQ(counted, located);
  }
  std::erase_if(added, [](const auto& layer) { return layer.expired(); });
  EXPECT_EQ(added.size(), map->layers().size());
}

TEST_F(Stack, MergingAnyLayersChangesNoByte) {
  for (int round = 0; round < 15; ++round) {
    for (int layer = 0; layer < 3; ++layer) push(change(100));
    std::vector<LayerPtr> chosen;
    for (const PageMap::Use& use : map->layers()) {
      if (chosen.empty() || random.oneIn(2)) chosen.push_back(use.layer);
    }
    const size_t others = map->layers().size() - chosen.size();
    LayerMerge merge(chosen, scratch.directory());
    LayerPtr merged;
    while (!merged) merged = merge.copySome(map);
    push(merged);
    ASSERT_EQ(map->layers().size(), others + 1);
    ASSERT_TRUE(sameBytes(contentsOf(*map), memory));
  }
}

TEST_F(Stack, OnlyUnnamedLayersAreChosenForMerging) {
  for (int round = 0; round < 60; ++round) push(change(2));
  const LayerPtr named = writeLayer(File::create(scratch.newPath()), memory, {{0, 1}});
  push(named);
  const auto chosen = unnamedWorthMerging(*map);
  EXPECT_GT(chosen.size(), 1U);
  for (const LayerPtr& layer : chosen) EXPECT_NE(layer, named);
}

TEST_F(Stack, AChainOf200CapturesStaysShallow) {
  ImagePtr image = std::make_shared<Image>(map);
  for (int round = 0; round < 200; ++round) {
    image = capture(image, change(2), unnamed());
    ASSERT_EQ(await(image->settled()), "none");
    ASSERT_LT(image->map()->layers().size(), 50U);
  }
  EXPECT_TRUE(sameBytes(contentsOf(*image), memory));
}

TEST_F(Stack, CapturesReadTheSameBeforeDuringAndAfterTheirDrains) {
  Scheduler::Token held = scheduler.hold();
  std::vector<std::pair<ImagePtr, Bytes>> chain{{std::make_shared<Image>(map), memory}};
  for (int round = 0; round < 5; ++round) {
    const ImagePtr image = capture(chain.back().first, change(300), unnamed());
    chain.emplace_back(image, memory);
    EXPECT_EQ(codeOf([&] { image->requireMap(); }), "INVALID_STATE");
    ASSERT_TRUE(sameBytes(contentsOf(*image), memory));
  }
  held.reset();
  const Image& top = *chain.back().first;
  while (!top.map()) ASSERT_TRUE(sameBytes(contentsOf(top), memory));
  for (const auto& [image, bytes] : chain) EXPECT_TRUE(sameBytes(contentsOf(*image), bytes));
}

TEST_F(Stack, ACaptureStoresOnlyWhatDiffersFromTheImageBelow) {
  memory = random.pages(kPages);
  const ImagePtr below = imageOf(memory);
  memory[bytesIn(300) + 1] ^= std::byte{1};
  overwrite(memory, bytesIn(7), zeroPages(2));
  const ImagePtr image = Image::capture(below, sourceOf(imageOf(memory)->map(), true), unnamed(), scheduler);
  ASSERT_EQ(await(image->settled()), "none");
  EXPECT_EQ(image->map()->layers().back().layer->storedPages(), 1U);
  EXPECT_TRUE(sameBytes(contentsOf(*image), memory));
}

TEST_F(Stack, AFailedDrainFailsTheCapturesAboveAndLeavesNoFile) {
  const std::string path = scratch.newPath();
  const ImagePtr first =
      capture(std::make_shared<Image>(map), change(9), LayerTarget::unnamed(scratch.newPath()));
  const ImagePtr second = capture(first, change(9), LayerTarget::named(path));
  const std::string code = await(first->settled());
  EXPECT_NE(code, "none");
  EXPECT_EQ(await(second->settled()), code);
  EXPECT_EQ(codeOf([&] { contentsOf(*second); }), code);
  EXPECT_NE(::access(path.c_str(), F_OK), 0);
}

TEST_F(Stack, AFlatFileHoldsTheSameBytes) {
  for (int round = 0; round < 8; ++round) push(change(60));
  const std::string path = scratch.newPath();
  const File flat = File::create(path);
  flat.resize(memory.size());
  writeFlat(*map, {0, 100}, flat, cancelled);
  writeFlat(*map, {100, kPages - 100}, flat, cancelled);
  EXPECT_TRUE(sameBytes(readFile(path), memory));
  cancelled = true;
  EXPECT_EQ(codeOf([&] { writeFlat(*map, {0, kPages}, flat, cancelled); }), "ABORTED");
}

TEST_F(Stack, DifferencesAreThoseOfTheBytes) {
  for (int round = 0; round < 12; ++round) {
    const Bytes before = memory;
    // A map of the same bytes that shares no layer must give the same answer.
    const PageMapPtr earlier = round % 2 == 0 ? map : imageOf(memory)->map();
    push(change(100));
    std::set<PageNumber> expected;
    std::set<PageNumber> found;
    for (PageNumber page = 0; page < kPages; ++page) {
      if (std::memcmp(&before[bytesIn(page)], &memory[bytesIn(page)], kPageBytes) != 0) expected.insert(page);
    }
    for (const PageRange range : differences(*earlier, *map, cancelled)) {
      for (PageNumber page = range.first; page < range.end(); ++page) found.insert(page);
    }
    ASSERT_EQ(found, expected);
  }
}

}  // namespace
}  // namespace vmfork::test
