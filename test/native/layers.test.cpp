#include "support/layers.hpp"

#include <set>

#include "pages/checksum.hpp"
#include "pages/image-files.hpp"

namespace vmfork::test {
namespace {

using Accept = LayerCache::Accept;

uint32_t bitwiseCrc32c(std::span<const std::byte> bytes) {
  uint32_t sum = UINT32_MAX;
  for (const std::byte byte : bytes) {
    sum ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) sum = sum >> 1 ^ (sum % 2 == 1 ? 0x82F6'3B78 : 0);
  }
  return ~sum;
}

TEST(Checksum, IsCrc32cAtEveryLengthAndAlignment) {
  EXPECT_EQ(checksum(std::as_bytes(std::span("123456789", 9))), 0xE306'9283);
  const Bytes bytes = Random(seedOf(1)).bytes(64);
  for (size_t start = 0; start < 8; ++start) {
    for (size_t length = 0; start + length <= bytes.size(); ++length) {
      const auto part = std::span(bytes).subspan(start, length);
      ASSERT_EQ(checksum(part), bitwiseCrc32c(part)) << start << "+" << length;
    }
  }
}

TEST(Checksum, OfManyPagesIsThatOfEach) {
  for (uint32_t count = 0; count < 10; ++count) {
    const Bytes pages = Random(seedOf(count)).pages(count);
    std::vector<uint32_t> sums(count);
    checksumPages(pages.data(), sums);
    for (uint32_t page = 0; page < count; ++page) ASSERT_EQ(sums[page], checksum(slice(pages, {page, 1})));
  }
}

TEST(Geometry, EveryMaskSplitsIntoRunsThatMakeItUp) {
  for (unsigned mask = 0; mask <= kWholeBlock; ++mask) {
    unsigned rebuilt = 0;
    int runs = 0;
    forEachRun(3, mask, [&](PageRange run) {
      rebuilt += run.maskIn(3);
      ++runs;
    });
    ASSERT_EQ(rebuilt, mask);
    ASSERT_EQ(runs, std::popcount(mask & ~(mask << 1))) << mask;
  }
}

TEST(BlockSet, AgreesWithASet) {
  constexpr uint32_t kBlocks = 192;
  Random random(seedOf(1));
  BlockSet blocks(kBlocks);
  std::set<BlockNumber> model{BlockSet::kNone};
  for (int round = 0; round < 2000; ++round) {
    const BlockNumber block = random.below(kBlocks);
    ASSERT_EQ(blocks.has(block), model.contains(block));
    if (random.oneIn(8)) {
      blocks.add(block);
      model.insert(block);
    } else {
      blocks.remove(block);
      model.erase(block);
    }
    const BlockNumber from = random.below(kBlocks + 1);
    ASSERT_EQ(blocks.next(from), *model.lower_bound(from));
    ASSERT_EQ(blocks.count(), model.size() - 1);
  }
}

// Pages 1-3 and 20-22 are stored, and 4-5 are zeros.
class LayerFile : public testing::Test {
 protected:
  static constexpr uint32_t kPages = 40;
  static constexpr size_t kStoredBytes = bytesIn(6);

  LayerFile() {
    overwrite(memory, bytesIn(1), random.pages(3));
    overwrite(memory, bytesIn(20), random.pages(3));
    id = writeLayer(File::create(path), memory, {{1, 5}, {20, 3}})->id();
    encoded = readFile(path);
  }

  static LayerIndex indexOf(const Bytes& bytes) {
    const File file = File::createInMemory("layer");
    file.writeAt(0, bytes);
    return readIndex(file, bytes.size());
  }

  Scratch scratch;
  Random random{seedOf(1)};
  LayerCache cache;
  const std::string path = scratch.newPath();
  Bytes memory = zeroPages(kPages);
  Bytes encoded;
  std::string id;
};

TEST_F(LayerFile, ReadsBackAndStoresNoZeros) {
  const LayerPtr layer = cache.open(path, Accept::OwnLayer);
  EXPECT_EQ(layer->id(), id);
  EXPECT_EQ(id.size(), 32U);
  EXPECT_EQ(layer->storedPages(), 6U);
  EXPECT_TRUE(isOwnLayerSize(encoded.size()));
  EXPECT_TRUE(layer->findDamage().empty());
  EXPECT_TRUE(sameBytes(contentsOf(*openImage(cache, {path}, true)), memory));
}

TEST_F(LayerFile, IsSharedWhileOpenAndReadAfreshOnceChanged) {
  const LayerPtr layer = cache.open(path, Accept::OwnLayer);
  EXPECT_EQ(cache.open(path, Accept::OwnLayer), layer);
  ASSERT_EQ(::truncate(path.c_str(), kPageBytes), 0);
  EXPECT_EQ(codeOf([&] { cache.open(path, Accept::OwnLayer); }), "INVALID_FILE");
  EXPECT_EQ(codeOf([&] { contentsOf(*PageMap(kPages).with({&layer, 1})); }), "LAYER_DAMAGED");
}

TEST_F(LayerFile, AFlippedBitSpoilsItsPageAlone) {
  encoded[bytesIn(4) + 99] ^= std::byte{4};
  const PageMapPtr map = openImage(cache, {scratch.newFile(encoded)}, true)->map();
  EXPECT_EQ(codeOf([&] { contentsOf(*map, {21, 1}); }), "LAYER_DAMAGED");
  EXPECT_TRUE(sameBytes(contentsOf(*map, {0, 21}), slice(memory, {0, 21})));
  const std::vector<PageRange> damage = map->layers().at(0).layer->findDamage();
  ASSERT_EQ(damage.size(), 1U);
  EXPECT_EQ(damage[0].first, 21U);
  EXPECT_EQ(damage[0].count, 1U);
}

TEST_F(LayerFile, EveryFlippedBitAndEveryCutOfTheIndexIsNoticed) {
  for (size_t at = kStoredBytes; at < encoded.size(); ++at) {
    for (int bit = 0; bit < 8; ++bit) {
      encoded[at] ^= std::byte{1} << bit;
      ASSERT_NE(codeOf([&] { indexOf(encoded); }), "none") << at << "." << bit;
      encoded[at] ^= std::byte{1} << bit;
    }
    ASSERT_EQ(codeOf([&] { indexOf({encoded.data(), encoded.data() + at}); }), "INVALID_FILE") << at;
  }
}

TEST_F(LayerFile, AFuzzedIndexWithAValidChecksumIsRefusedOrSafeToRead) {
  const std::array<uint32_t, 8> edges{0, 1, kPages - 1, kPages, kPages + 1, 1U << 28, INT32_MAX, UINT32_MAX};
  const LayerIndex sound = indexOf(encoded);
  std::set<std::string> codes;
  for (int round = 0; round < 1000; ++round) {
    LayerIndex index = sound;
    for (uint32_t edits = 1 + random.below(2); edits > 0; --edits) {
      LayerRun& run = index.runs[random.below(index.runs.size())];
      const std::array fields{&run.pages.first, &run.pages.count, &run.firstSlot, &index.imagePages};
      *fields[random.below(4)] = random.oneIn(2) ? edges[random.below(edges.size())] : random.below(kPages);
    }
    Bytes bytes = encodeIndex(index);
    bytes.insert(bytes.begin(), encoded.data(), encoded.data() + kStoredBytes);
    const auto file = std::make_shared<const File>(File::createInMemory("layer"));
    file->writeAt(0, bytes);
    LayerPtr layer;
    codes.insert(
        codeOf([&] { layer = std::make_shared<const Layer>(file, readIndex(*file, bytes.size())); }));
    if (!layer) continue;
    PageNumber next = 0;
    for (const LayerRun& run : layer->index().runs) {
      ASSERT_GE(run.pages.first, next) << round;
      ASSERT_LE(uint64_t{run.pages.first} + run.pages.count, layer->index().imagePages) << round;
      next = run.pages.end();
    }
    ASSERT_TRUE(layer->findDamage().empty()) << round;
  }
  EXPECT_EQ(codes, (std::set<std::string>{"LAYER_DAMAGED", "none"}));
}

TEST_F(LayerFile, OfAnotherSizeDoesNotStack) {
  const std::string smaller = scratch.newFile(random.pages(kPages - 1));
  EXPECT_EQ(codeOf([&] { openImage(cache, {smaller, path}, false); }), "INVALID_FILE");
}

TEST_F(LayerFile, AGuestCannotPassItsMemoryOffAsOne) {
  Bytes forged = zeroPages(kPages);
  overwrite(forged, forged.size() - encoded.size(), encoded);
  const std::string full = scratch.newFile(forged);
  EXPECT_TRUE(sameBytes(contentsOf(*openImage(cache, {full}, false)), forged));
  EXPECT_EQ(codeOf([&] { openImage(cache, {full}, true); }), "LAYER_DAMAGED");
}

TEST_F(LayerFile, InADiffWrittenZerosHideAndHolesInherit) {
  if (!hasExactExtents(scratch.directory())) GTEST_SKIP() << "TMPDIR does not keep holes page by page.";
  const std::string diffPath = scratch.newPath();
  const File diff = File::create(diffPath);
  diff.resize(memory.size());
  for (const auto& [page, bytes] : {std::pair{2U, zeroPages(1)}, std::pair{kPages - 1, random.pages(1)}}) {
    diff.writeAt(bytesIn(page), bytes);
    overwrite(memory, bytesIn(page), bytes);
  }
  EXPECT_TRUE(sameBytes(contentsOf(*openImage(cache, {path, diffPath}, false)), memory));
}

}  // namespace
}  // namespace vmfork::test
