#include <sys/un.h>

#include <filesystem>

#include "support/guests.hpp"
#include "uffd/view.hpp"

namespace vmfork::test {
namespace {

GuestOptions filling(uint32_t pages, std::shared_ptr<FaultTrail> trail = nullptr) {
  GuestOptions options;
  options.fillPages = pages;
  options.trail = std::move(trail);
  return options;
}

// Runs `work` with each vCPU and its number, all at once.
template <typename Work>
void onEveryVcpu(const Machine& machine, Work work) {
  std::vector<std::jthread> threads;
  threads.reserve(kVcpus);
  for (uint32_t number = 0; number < kVcpus; ++number) {
    threads.emplace_back([&, number] { EXPECT_NO_THROW(work(machine.process.vcpus[number], number)); });
  }
}

// With the adaptive fill, single pages, and windows of less and more than a block.
class Faults : public EngineTest, public testing::WithParamInterface<uint32_t> {};
INSTANTIATE_TEST_SUITE_P(FillPages, Faults, testing::Values(0, 1, 4, 256), testing::PrintToStringParamName());

TEST_P(Faults, AFillSkipsPresentPagesAndStopsAtTheEndOfARegion) {
  const auto machine = start(image, original, filling(GetParam()));
  for (const PageNumber page : {kLowPages - 1, kImagePages - 1, kLowPages + 2, 5U, 37U, 38U}) {
    machine->writeAt(bytesIn(page) + 100, random.bytes(8));
  }
  EXPECT_TRUE(machine->reads(kEveryPage));
}

TEST_P(Faults, EveryWaiterWakesWithTheRightBytes) {
  const auto trail = std::make_shared<FaultTrail>();
  for (uint32_t round = 0; round < 4; ++round) {
    const auto machine = start(image, original, filling(GetParam(), trail));
    onEveryVcpu(*machine, [&](const Vcpu& vcpu, uint32_t number) {
      // They go in pairs, which wait for the same pages.
      Random order(seedOf(number / 2));
      for (int step = 0; step < 30; ++step) {
        const PageRange range = order.range(kImagePages, 24);
        ASSERT_TRUE(sameBytes(vcpu.read(range), slice(original, range)));
      }
      ASSERT_TRUE(sameBytes(vcpu.read(kEveryPage), original));
    });
  }
}

TEST_P(Faults, DiscardedPagesStayZerosThroughPrefetchAndInAChild) {
  const GuestOptions options = filling(GetParam(), std::make_shared<FaultTrail>());
  ASSERT_TRUE(start(image, original, options)->reads(kEveryPage));
  const auto machine = start(image, original, options);
  for (PageNumber page = 0; page + 40 < kImagePages; page += 40) {
    ASSERT_TRUE(machine->reads({page, 3}));
    // One of these has been read, and the others may be on their way in.
    machine->discard({page + 2, 1 + random.below(30)});
    ASSERT_TRUE(machine->reads({page + 1, 3}));
  }
  machine->discard({kLowPages - 3, 6});
  machine->writeAt(bytesIn(kLowPages) + 9, random.bytes(1));
  const ImagePtr capture = freeze(*machine);
  EXPECT_TRUE(start(capture, machine->expected)->reads(kEveryPage));
  EXPECT_TRUE(machine->reads(kEveryPage));
  EXPECT_TRUE(drainsTo(capture, machine->expected));
}

TEST_P(Faults, EveryFaultEndsWhileAnotherThreadDiscards) {
  const auto machine = start(image, original, filling(GetParam()));
  // Each vCPU owns every fourth run of three pages, so all share blocks and each knows what to expect.
  onEveryVcpu(*machine, [&](const Vcpu& vcpu, uint32_t number) {
    Random own(seedOf(number));
    for (int step = 0; step < 250; ++step) {
      const PageRange range{(own.below(kImagePages / 3 / kVcpus) * kVcpus + number) * 3, 3};
      if (own.oneIn(number == 0 ? 1 : 6)) {
        vcpu.discard(range);
        overwrite(machine->expected, bytesIn(range.first), zeroPages(range.count));
      } else if (own.oneIn(3)) {
        const Bytes bytes = own.bytes(kPageBytes + 8);
        vcpu.write(bytesIn(range.first), bytes);
        overwrite(machine->expected, bytesIn(range.first), bytes);
      }
      ASSERT_TRUE(sameBytes(vcpu.read(range), slice(machine->expected, range))) << "page " << range.first;
    }
  });
  EXPECT_TRUE(drainsTo(freeze(*machine), machine->expected));
  EXPECT_TRUE(machine->reads(kEveryPage));
  EXPECT_TRUE(comesToRest());
}

using Serving = EngineTest;

TEST_F(Serving, AnIdleGuestCostsNoCpuAndIsServedAfterwards) {
  const auto machine = start(image, original);
  machine->write(3, random.pages(1));
  EXPECT_TRUE(comesToRest());
  onEveryVcpu(*machine, [&](const Vcpu& vcpu, uint32_t) {
    EXPECT_TRUE(sameBytes(vcpu.read(kEveryPage), machine->expected));
  });
  EXPECT_EQ(machine->guest->counters().filledPages.get(), kImagePages);
}

TEST_F(Serving, AGuestWhoseLayerIsCutOffIsKilledAndOthersRunOn) {
  const std::string path = scratch.newPath();
  const auto doomed = start(imageOf(original, File::create(path)), original);
  const auto other = start(image, original);
  std::filesystem::resize_file(path, bytesIn(kLowPages));
  EXPECT_EQ(codeOf([&] { doomed->reads({kImagePages - 1, 1}); }), "GUEST_GONE");
  EXPECT_EQ(await(doomed->guest->closed()), "LAYER_DAMAGED");
  EXPECT_TRUE(other->reads(kEveryPage));
}

TEST_F(Serving, AThousandGuestsKilledDuringPrefetchLeaveNoDescriptor) {
  const size_t before = openDescriptors();
  {
    const auto trail = std::make_shared<FaultTrail>();
    std::array<Door, 2> doors{Door(engine, image, scratch.newPath(), filling(0, trail)),
                              Door(engine, image, scratch.newPath(), filling(256))};
    for (int round = 0; round < 1000; ++round) {
      Door& door = doors[round % 2];
      const GuestProcess process(door.path(), kImagePages);
      const std::shared_ptr<Guest> guest = door.next().guest;
      ASSERT_TRUE(guest) << round;
      process.vcpus[1].startReading(kEveryPage);
      const PageRange range{random.below(48), 1};
      if (!random.oneIn(4)) {
        ASSERT_TRUE(sameBytes(process.vcpus[0].read(range), slice(original, range)));
      }
      random.oneIn(2) ? process.kill() : guest->close();
      ASSERT_EQ(await(guest->closed()), "none") << round;
    }
  }
  EXPECT_TRUE(eventually([&] { return openDescriptors() == before; })) << openDescriptors() - before;
}

TEST_F(Serving, StoppingTheEngineKillsItsGuests) {
  const auto machine = start(image, original);
  machine->write(0, random.pages(100));
  const ImagePtr capture = freeze(*machine);
  engine.stop();
  EXPECT_EQ(codeOf([&] { machine->reads(kEveryPage); }), "GUEST_GONE");
}

TEST_F(Serving, ViewsArePrivateCopiesOfTheirRange) {
  const PageRange range{21, 300};
  const View lazy(engine, image, range, {});
  const File flat = File::openForReading(scratch.newFile(original));
  const View mapped(flat, range);
  for (const View* view : {&lazy, &mapped}) {
    Bytes expected = slice(original, range);
    std::byte* data = view->mapping().data();
    data[bytesIn(7)] = expected[bytesIn(7)] = ~expected[bytesIn(7)];
    EXPECT_TRUE(sameBytes({data, data + view->mapping().size()}, expected));
  }
  EXPECT_TRUE(sameBytes(contentsOf(*image), original));
  EXPECT_TRUE(sameBytes(readFile(flat.name()), original));
}

TEST_F(Serving, ViewsClosedDuringPrefetchLeaveNoDescriptor) {
  const size_t before = openDescriptors();
  for (int round = 0; round < 200; ++round) {
    const View view(engine, image, kEveryPage, filling(256));
    const size_t at = random.below(original.size());
    ASSERT_EQ(view.mapping().data()[at], original[at]);
  }
  EXPECT_TRUE(eventually([&] { return openDescriptors() == before; })) << openDescriptors() - before;
}

// Here the test itself is the peer.
class Handshakes : public EngineTest {
 protected:
  static Descriptor connect(const Door& door) {
    sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
    door.path().copy(address.sun_path, sizeof address.sun_path - 1);
    Descriptor socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    check(::connect(socket.get(), reinterpret_cast<sockaddr*>(&address), sizeof address), "connect");
    return socket;
  }

  const Mapping memory{bytesIn(kImagePages)};
  const Address address = reinterpret_cast<Address>(memory.data());
  const std::string text = R"([{"base_host_virt_addr":)" + std::to_string(address) + R"(,"size":)" +
                           std::to_string(memory.size()) + R"(,"offset":0}])";
};

TEST_F(Handshakes, MayArriveByteByByte) {
  Door door(engine, image, scratch.newPath());
  const Userfault userfault = Userfault::create();
  userfault.watch({address, memory.size()}, Userfault::Faults::Missing);
  const Descriptor socket = connect(door);
  ASSERT_TRUE(sendWithDescriptors(socket.get(), "[", std::array{userfault.fd()}));
  for (const char letter : text.substr(1)) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    ASSERT_TRUE(sendAll(socket.get(), &letter, 1));
  }
  const Door::Arrival arrival = door.next();
  ASSERT_EQ(arrival.code, "none");
  EXPECT_TRUE(sameBytes({memory.data(), memory.data() + memory.size()}, original));
  arrival.guest->close();
}

TEST_F(Handshakes, OddOnesFailWithoutALeakAndTheNextGuestIsServed) {
  Door door(engine, image, scratch.newPath());
  const Userfault userfault = Userfault::create();
  const int good = userfault.fd();
  const size_t before = openDescriptors();
  const std::pair<std::string, std::vector<int>> cases[] = {
      {"", {}},
      {text, {}},
      {text, {STDERR_FILENO}},
      {text.substr(0, 20), {good}},
      {"}", {good, good, good, good}},
      {"[" + std::string(70'000, ' '), {good}},
  };
  for (const auto& [sent, descriptors] : cases) {
    const int socket = connect(door).release();
    descriptors.empty() ? sendAll(socket, sent.data(), sent.size())
                        : sendWithDescriptors(socket, sent, descriptors);
    ::close(socket);
    EXPECT_EQ(door.next().code, "HANDSHAKE_FAILED") << sent.substr(0, 80);
  }
  EXPECT_TRUE(eventually([&] { return openDescriptors() == before; })) << openDescriptors() - before;
  EXPECT_TRUE(Machine(door, original).reads(kEveryPage));
}

TEST_F(Handshakes, SilenceTimesOut) {
  Door door(engine, image, scratch.newPath(), {}, std::chrono::milliseconds(20));
  const Descriptor socket = connect(door);
  EXPECT_EQ(door.next().code, "HANDSHAKE_FAILED");
}

TEST_F(Handshakes, AGuestOfTheWrongSizeIsKilledAndNotLeftHanging) {
  Door door(engine, image, scratch.newPath());
  const GuestProcess process(door.path(), kImagePages + 1);
  EXPECT_EQ(door.next().code, "INVALID_FILE");
  EXPECT_EQ(codeOf([&] { process.vcpus[0].read({0, 1}); }), "GUEST_GONE");
}

}  // namespace
}  // namespace vmfork::test
