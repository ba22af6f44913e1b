#include <sys/resource.h>
#include <sys/un.h>

#include "support/guests.hpp"

namespace vmfork::test {
namespace {

// While it lives, this process can open nothing.
class NoDescriptors {
 public:
  NoDescriptors() {
    check(::getrlimit(RLIMIT_NOFILE, &before_), "getrlimit");
    const rlimit none{STDERR_FILENO + 1, before_.rlim_max};
    check(::setrlimit(RLIMIT_NOFILE, &none), "setrlimit");
  }
  NoDescriptors(const NoDescriptors&) = delete;
  NoDescriptors& operator=(const NoDescriptors&) = delete;
  ~NoDescriptors() { ::setrlimit(RLIMIT_NOFILE, &before_); }

 private:
  rlimit before_{};
};

using Shortage = EngineTest;

TEST_F(Shortage, OfDescriptorsDelaysADrainAndKillsNoGuest) {
  const auto parent = start(image, original);
  parent->write(10, random.pages(200));
  Scheduler::Token held = engine.scheduler.hold();
  const ImagePtr first = freeze(*parent);
  const Bytes atFirst = parent->expected;
  const auto child = start(first, atFirst);
  ImagePtr second;
  {
    const NoDescriptors shortage;
    held.reset();
    ASSERT_TRUE(eventually([&] { return !reports.all().empty(); }));
    parent->write(100, random.pages(200));
    second = freeze(*parent);
    EXPECT_TRUE(child->reads({0, 150}));
    EXPECT_FALSE(first->settled().waitFor(std::chrono::milliseconds(100)));
  }
  EXPECT_TRUE(drainsTo(second, parent->expected));
  EXPECT_TRUE(drainsTo(first, atFirst));
  EXPECT_TRUE(child->reads(kEveryPage));
  EXPECT_TRUE(parent->reads(kEveryPage));
  EXPECT_EQ(reports.all().size(), 1U);
}

TEST_F(Shortage, OfDescriptorsLeavesAServerListening) {
  Door door(engine, image, scratch.newPath());
  const Machine running(door, original);
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  door.path().copy(address.sun_path, sizeof address.sun_path - 1);
  Descriptor socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  {
    const NoDescriptors shortage;
    check(::connect(socket.get(), reinterpret_cast<sockaddr*>(&address), sizeof address), "connect");
    for (int attempt = 0; attempt < 3; ++attempt) EXPECT_EQ(door.next().code, "SYSTEM_ERROR");
    EXPECT_TRUE(running.reads(kEveryPage));
  }
  socket.reset();
  std::string code = "SYSTEM_ERROR";
  while (code == "SYSTEM_ERROR") code = door.next().code;
  EXPECT_EQ(code, "HANDSHAKE_FAILED");
  EXPECT_TRUE(Machine(door, original).reads(kEveryPage));
}

}  // namespace
}  // namespace vmfork::test
