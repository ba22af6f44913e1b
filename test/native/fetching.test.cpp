#include <future>

#include "pages/compaction.hpp"
#include "pages/image-files.hpp"
#include "support/guests.hpp"

namespace vmfork::test {
namespace {

using namespace std::chrono_literals;

// Fills in a copy of a layer when the test says so. Every page is stored, so slots are page numbers.
class ManualFetcher : public LayerFetcher {
 public:
  explicit ManualFetcher(const Bytes& memory) : memory_(memory) { file->resize(memory.size()); }

  bool has(Slot first, uint32_t count) const override {
    const std::lock_guard lock(mutex_);
    return std::all_of(here_.begin() + first, here_.begin() + first + count, std::identity());
  }

  void fetch(Slot first, uint32_t count, Outcome::Listener done) override {
    const std::lock_guard lock(mutex_);
    waiting_.emplace_back(PageRange{first, count}, std::move(done));
    ++fetches;
  }

  void bring(PageRange range) {
    file->writeAt(bytesIn(range.first), slice(memory_, range));
    const std::lock_guard lock(mutex_);
    std::fill_n(here_.begin() + range.first, range.count, true);
  }

  void answer(const Outcome::Failure& failure = {}) {
    std::unique_lock lock(mutex_);
    const auto waiting = std::exchange(waiting_, {});
    lock.unlock();
    for (const auto& [range, done] : waiting) {
      if (!failure) bring(range);
      done(failure);
    }
  }

  const std::shared_ptr<File> file = std::make_shared<File>(File::createInMemory("partial"));
  std::atomic<size_t> fetches = 0;

 private:
  const Bytes& memory_;
  mutable std::mutex mutex_;
  std::array<bool, kImagePages> here_{};
  std::vector<std::pair<PageRange, Outcome::Listener>> waiting_;
};

class Fetching : public EngineTest {
 protected:
  static std::future<Bytes> startReading(const Vcpu& vcpu, PageRange range) {
    return std::async(std::launch::async, [&vcpu, range] { return vcpu.read(range); });
  }

  bool fetchesReach(size_t count) {
    return eventually([&] { return fetcher->fetches == count; });
  }

  const std::shared_ptr<ManualFetcher> fetcher = std::make_shared<ManualFetcher>(original);
  const LayerPtr layer =
      std::make_shared<Layer>(fetcher->file, image->map()->layers()[0].layer->index(), fetcher);
  const ImagePtr remote = std::make_shared<Image>(PageMap(kImagePages).with({&layer, 1}));
};

TEST_F(Fetching, AReadAnswersThatAPageIsNotHereAndFetchesNothing) {
  fetcher->bring({0, 10});
  EXPECT_TRUE(sameBytes(contentsOf(*remote->map(), {0, 10}), slice(original, {0, 10})));
  EXPECT_THROW(contentsOf(*remote->map(), {0, 11}), NotFetched);
  EXPECT_THROW(layer->findDamage(), NotFetched);
  EXPECT_EQ(fetcher->fetches, 0U);
}

TEST_F(Fetching, AFaultIsParkedUntilItsPageComesAndHoldsUpNobodyElse) {
  fetcher->bring({100, 1});
  // More than there are fault threads.
  std::vector<std::unique_ptr<Machine>> machines;
  std::vector<std::future<Bytes>> reads;
  reads.reserve(17);
  for (int count = 0; count < 17; ++count) {
    reads.push_back(startReading(machines.emplace_back(start(remote, original))->process.vcpus[1], {7, 1}));
  }
  EXPECT_TRUE(fetchesReach(17));
  for (const auto& machine : machines) EXPECT_TRUE(machine->reads({100, 1}));
  EXPECT_TRUE(comesToRest());
  for (auto& read : reads) EXPECT_EQ(read.wait_for(0s), std::future_status::timeout);
  fetcher->answer();
  for (auto& read : reads) EXPECT_TRUE(sameBytes(read.get(), slice(original, {7, 1})));
}

TEST_F(Fetching, VcpusThatWantOnePageShareOneFetch) {
  const auto machine = start(remote, original);
  std::vector<std::future<Bytes>> reads;
  for (const Vcpu& vcpu : machine->process.vcpus) reads.push_back(startReading(vcpu, {7, 1}));
  EXPECT_TRUE(eventually([&] { return machine->guest->counters().missingFaults.get() == kVcpus; }));
  EXPECT_TRUE(comesToRest());
  EXPECT_EQ(fetcher->fetches, 1U);
  fetcher->answer();
  for (auto& read : reads) EXPECT_TRUE(sameBytes(read.get(), slice(original, {7, 1})));
}

TEST_F(Fetching, NeitherAGuessNorADiscardedPageIsFetched) {
  GuestOptions options;
  options.fillPages = 256;
  fetcher->bring({0, kBlockPages + 3});
  const auto machine = start(remote, original, options);
  machine->discard({40, 2});
  EXPECT_TRUE(machine->reads({0, kBlockPages + 3}));
  EXPECT_TRUE(machine->reads({40, 2}));
  EXPECT_EQ(fetcher->fetches, 0U);
  EXPECT_TRUE(reports.all().empty());
}

TEST_F(Fetching, AFailedFetchEndsItsGuestWithTheCause) {
  const auto machine = start(remote, original);
  auto read = startReading(machine->process.vcpus[0], {7, 1});
  EXPECT_TRUE(fetchesReach(1));
  fetcher->answer(Error("TIMEOUT", "The bucket is silent."));
  EXPECT_EQ(codeOf([&] { read.get(); }), "GUEST_GONE");
  EXPECT_EQ(await(machine->guest->closed()), "TIMEOUT");
}

TEST_F(Fetching, AFetchMayOutliveItsGuest) {
  auto machine = start(remote, original);
  const std::weak_ptr<Guest> guest = machine->guest;
  machine->process.vcpus[0].startReading({7, 1});
  ASSERT_TRUE(fetchesReach(1));
  machine.reset();
  EXPECT_TRUE(eventually([&] { return guest.expired(); }));
  fetcher->answer();
}

TEST_F(Fetching, ADrainComparesOnlyWithPagesThatAreHere) {
  fetcher->bring({0, 100});
  const ImagePtr capture = Image::capture(remote, sourceOf(image->map(), true),
                                          LayerTarget::unnamed(scratch.directory()), engine.scheduler);
  ASSERT_TRUE(drainsTo(capture, original));
  EXPECT_EQ(capture->map()->layers().back().layer->storedPages(), kImagePages - 100);
  EXPECT_EQ(fetcher->fetches, 0U);
}

TEST_F(Fetching, AMergeLeavesOutALayerThatIsNotAllHere) {
  Bytes memory = original;
  overwrite(memory, 0, random.pages(500));
  const std::array above{writeLayer(File::createInMemory("layer"), memory, {{0, 300}}),
                         writeLayer(File::createInMemory("layer"), memory, {{300, 200}})};
  const PageMapPtr map = remote->map()->with(above);
  EXPECT_TRUE(unnamedWorthMerging(*map).empty());

  LayerMerge merge({layer, above[0], above[1]}, scratch.directory());
  LayerPtr merged;
  while (!merged) merged = merge.copySome(map);
  EXPECT_EQ(merged->storedPages(), 500U);
  EXPECT_EQ(fetcher->fetches, 0U);

  fetcher->bring(kEveryPage);
  EXPECT_TRUE(sameBytes(contentsOf(*map->with({&merged, 1})), memory));
  EXPECT_EQ(unnamedWorthMerging(*map), std::vector{layer});
}

}  // namespace
}  // namespace vmfork::test
