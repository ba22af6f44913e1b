#include "disks/drive.hpp"
#include "pages/checksum.hpp"
#include "support/layers.hpp"

namespace vmfork::test {
namespace {

using disks::Drive;
using disks::Stack;
using disks::StackPtr;

constexpr uint32_t kPages = 700;
constexpr uint64_t kSize = bytesIn(kPages) - 512;

class Drives : public testing::Test {
 protected:
  Drive open(StackPtr below, std::optional<File> mirror = {}) {
    return {{kSize, std::move(below), scratch_.directory(), std::move(mirror)}, flags_};
  }

  void setFlag(const Drive& drive) { flags_.file().writeAt(drive.flagOffset(), filled(1, 1)); }

  static Bytes read(Drive& drive, uint64_t offset = 0, size_t length = kSize) {
    Bytes buffer;
    const auto bytes = drive.read(offset, length, buffer);
    return {bytes.begin(), bytes.end()};
  }

  static Bytes contents(const Stack& stack) {
    Bytes bytes = zeroPages(kPages);
    stack.read({0, kPages}, {bytes.data(), 0});
    bytes.resize(kSize);
    return bytes;
  }

  // As the library does it, from the file alone.
  static PageMapPtr settle(Stack& stack, const PageMap& below) {
    const LayerPtr finished = stack.finishTop();
    const LayerPtr layer = LayerCache().open("/proc/self/fd/" + std::to_string(finished->file().fd()),
                                             LayerCache::Accept::OwnLayer);
    stack.settle(below.with({&layer, 1}));
    return stack.map();
  }

  Scratch scratch_;
  disks::SealFlags flags_;
  const StackPtr zeros_ = std::make_shared<Stack>(std::make_shared<const PageMap>(kPages));
};

void writeSomewhere(Random& random, Drive& drive, Bytes& model) {
  const size_t unit = random.oneIn(3) ? 512 : kPageBytes;
  const uint64_t offset = unit * random.below(kSize / unit);
  const size_t length = std::min(kSize - offset, unit * (1 + random.below(random.oneIn(8) ? 200 : 6)));
  const Bytes bytes = random.oneIn(4) ? filled(length, 0) : random.bytes(length);
  drive.write(offset, bytes);
  overwrite(model, offset, bytes);
}

TEST_F(Drives, SectorWritesAcrossSealsMatchAModel) {
  for (const bool isMirrored : {false, true}) {
    Random random(seedOf(isMirrored));
    Bytes model = filled(kSize, 0);
    const std::string path = scratch_.newFile(model);
    Drive drive = open(zeros_, isMirrored ? std::optional(File::openForWriting(path)) : std::nullopt);
    std::vector<std::pair<StackPtr, Bytes>> seals;
    for (int seal = 0; seal < 12; ++seal) {
      for (int write = 0; write < 60; ++write) writeSomewhere(random, drive, model);
      setFlag(drive);
      const Bytes sealed = model;
      for (uint32_t write = random.below(3); write > 0; --write) writeSomewhere(random, drive, model);
      seals.emplace_back(drive.take(), sealed);
      ASSERT_TRUE(sameBytes(read(drive), model));
      ASSERT_TRUE(sameBytes(contents(*seals.back().first), sealed));
    }
    PageMapPtr below = zeros_->map();
    for (const auto& [stack, sealed] : seals) {
      below = settle(*stack, *below);
      ASSERT_TRUE(sameBytes(contents(*stack), sealed));
    }
    EXPECT_TRUE(sameBytes(isMirrored ? readFile(path) : read(drive), model));
  }
}

TEST_F(Drives, ATakeWithoutWritesGivesNothingNew) {
  Drive drive = open(zeros_);
  setFlag(drive);
  drive.write(0, filled(1, 7));
  EXPECT_EQ(drive.take(), nullptr);
  EXPECT_NE(drive.take(), nullptr);
  EXPECT_EQ(drive.take(), nullptr);
}

TEST_F(Drives, NothingReachesPastTheEnd) {
  Drive drive = open(zeros_);
  EXPECT_EQ(read(drive, kSize - 1, 100).size(), 1U);
  EXPECT_EQ(read(drive, UINT64_MAX, 100).size(), 0U);
  for (const uint64_t offset : {kSize - 1, kSize, UINT64_MAX}) {
    EXPECT_EQ(codeOf([&] { drive.write(offset, filled(2, 1)); }), "SYSTEM_ERROR");
  }
  EXPECT_EQ(drive.take(), nullptr);
}

TEST_F(Drives, ADiscardWithAnOldMarkDoesNothing) {
  Drive drive = open(zeros_);
  drive.write(0, filled(kPageBytes, 7));
  const std::array everything{PageRange{0, UINT32_MAX}};
  drive.mark(1);
  drive.mark(2);
  drive.discard(1, everything);
  EXPECT_EQ(read(drive, 0, 1), filled(1, 7));
  drive.discard(2, everything);
  EXPECT_EQ(read(drive, 0, 1), filled(1, 0));
}

TEST_F(Drives, ALayerWithAMutatedListOfSlotsIsRefusedOrStaysInsideItsFile) {
  Random random(seedOf(3));
  Drive drive = open(zeros_);
  for (const uint32_t page : {9, 3, 4, 600, 1}) drive.write(bytesIn(page), random.pages(1));
  const LayerPtr layer = drive.take()->finishTop();
  const Bytes good = readFile("/proc/self/fd/" + std::to_string(layer->file().fd()));
  const size_t indexStart = bytesIn(5);
  const size_t checksumAt = good.size() - 17;
  std::map<std::string, int> outcomes;
  for (int round = 0; round < 1000; ++round) {
    Bytes bytes = good;
    bytes[indexStart + random.below(checksumAt - indexStart)] ^= std::byte(1 << random.below(8));
    const uint32_t sum = checksum(std::span(bytes).subspan(indexStart, checksumAt - indexStart));
    std::memcpy(&bytes[checksumAt], &sum, sizeof sum);
    const File file = File::createInMemory("layer");
    file.writeAt(0, bytes);
    ++outcomes[codeOf([&] {
      const LayerIndex index = readIndex(file, bytes.size());
      for (const LayerRun& run : index.runs) {
        ASSERT_TRUE(run.isZeros() || uint64_t{run.firstSlot} + run.pages.count <= index.checksums.size());
      }
    })];
  }
  EXPECT_GT(outcomes["none"], 0);
  EXPECT_EQ(outcomes["none"] + outcomes["LAYER_DAMAGED"], 1000);
}

}  // namespace
}  // namespace vmfork::test
