#pragma once

#include "guest-protocol.hpp"
#include "layers.hpp"
#include "uffd/server.hpp"

namespace vmfork::test {

// The regions meet in the middle of a leaf of the page map, and the image ends in the middle of a block.
constexpr uint32_t kLowPages = 19 * kBlockPages;
constexpr uint32_t kImagePages = kLowPages + 13 * kBlockPages + 5;
constexpr PageRange kEveryPage{0, kImagePages};

// A server, and what it has told its listener.
class Door {
 public:
  struct Arrival {
    std::shared_ptr<Guest> guest;
    std::string code;
  };

  Door(Engine& engine, ImagePtr image, std::string path, const GuestOptions& options = {},
       Clock::duration handshakeTimeout = kPatience);
  Door(const Door&) = delete;
  Door& operator=(const Door&) = delete;
  ~Door() { server_->close(); }

  const std::string& path() const { return path_; }
  Arrival next();

 private:
  struct Queue;

  std::string path_;
  std::shared_ptr<Queue> queue_;
  std::shared_ptr<Server> server_;
};

// A thread of the guest. Its calls throw GUEST_GONE if the process has ended, and TIMEOUT if it hangs.
class Vcpu {
 public:
  Bytes read(PageRange range) const;
  void write(size_t offset, const Bytes& bytes) const;
  void discard(PageRange range) const;
  // Nobody collects the reply, so this is the vCPU's last order.
  void startReading(PageRange range) const;

  Descriptor socket;

 private:
  void send(const void* data, size_t bytes) const;
  Bytes reply(size_t bytes) const;
};

// A second process, which takes real faults.
class GuestProcess {
 public:
  GuestProcess(const std::string& socketPath, uint32_t imagePages);
  GuestProcess(const GuestProcess&) = delete;
  GuestProcess& operator=(const GuestProcess&) = delete;
  ~GuestProcess();

  void kill() const;

  std::array<Vcpu, kVcpus> vcpus;

 private:
  pid_t pid_ = 0;
};

// A served process, and a plain array of what its memory should hold.
struct Machine {
  Machine(Door& door, Bytes contents);

  void write(PageNumber first, const Bytes& bytes) { writeAt(bytesIn(first), bytes); }
  void writeAt(size_t offset, const Bytes& bytes);
  void discard(PageRange range);
  testing::AssertionResult reads(PageRange range) const;

  Bytes expected;
  GuestProcess process;
  std::shared_ptr<Guest> guest;
};

class EngineTest : public testing::Test {
 protected:
  void SetUp() override;

  std::unique_ptr<Machine> start(ImagePtr from, const Bytes& contents, const GuestOptions& options = {});
  ImagePtr freeze(Machine& machine);
  // Waits for the drain, and compares.
  testing::AssertionResult drainsTo(const ImagePtr& capture, const Bytes& expected);

  Scratch scratch;
  Random random{seedOf(1)};
  const Bytes original = random.pages(kImagePages);
  const ImagePtr image = imageOf(original);
  Reports reports;
  Engine engine{reports.reporter};
};

size_t openDescriptors();
// Whether all of our threads go to sleep, and stay so.
bool comesToRest();

}  // namespace vmfork::test
