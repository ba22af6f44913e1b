// The probe as a program inside a Linux guest, so that benchmarks can run on any image.
//
//   vmfork-probe-linux TERMINAL ARENA_MIB [DISK]
#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <termios.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "testing/probe/loop.hpp"

namespace vmfork::probe {
namespace {

volatile std::sig_atomic_t inputSignalled = 1;

class LinuxProcess final : public Machine {
 public:
  LinuxProcess(int terminal, int disk, char* arena, uint64_t bytes)
      : terminal_(terminal),
        disk_(disk),
        diskBytes_(std::max<off_t>(::lseek(disk, 0, SEEK_END), 0)),
        arena_(arena),
        bytes_(bytes) {}

  uint64_t arenaBytes() const override { return bytes_; }
  uint32_t cpuCount() const override { return 1; }
  uint64_t nanoseconds() const override {
    return std::chrono::steady_clock::now().time_since_epoch().count();
  }
  const uint32_t* readable(uint64_t offset) const override {
    return reinterpret_cast<uint32_t*>(arena_ + offset);
  }
  uint32_t* writable(uint64_t offset) override { return reinterpret_cast<uint32_t*>(arena_ + offset); }
  bool hasInput() const override { return inputSignalled != 0; }

  size_t receive(char* bytes, size_t capacity) override {
    inputSignalled = 0;
    const ssize_t count = ::read(terminal_, bytes, capacity);
    if (count > 0) inputSignalled = 1;
    return std::max<ssize_t>(count, 0);
  }

  size_t send(const char* bytes, size_t count) override {
    return std::max<ssize_t>(::write(terminal_, bytes, count), 0);
  }

  void awaitInput() const {
    pollfd input{.fd = terminal_, .events = POLLIN, .revents = 0};
    ::poll(&input, 1, -1);
    inputSignalled = 1;
  }

  void wakeOtherCpus() override {}
  bool hasBalloon() override { return false; }
  void discard(uint64_t /*offset*/, uint64_t /*bytes*/) override {}
  void reboot() override { ::_exit(0); }
  uint64_t diskBytes(uint32_t disk) override { return disk == 0 ? diskBytes_ : 0; }

  bool transferPage(Transfer transfer, uint32_t /*disk*/, uint64_t offset, uint32_t* page) override {
    alignas(kPageBytes) static char aligned[kPageBytes];
    if (transfer == Transfer::ToDisk) std::memcpy(aligned, page, kPageBytes);
    if (!move(transfer, offset, aligned, kPageBytes)) return false;
    if (transfer == Transfer::FromDisk) std::memcpy(page, aligned, kPageBytes);
    return true;
  }

  bool transferTile(Transfer transfer, uint32_t /*disk*/, uint64_t offset, uint32_t bytes) override {
    return move(transfer, offset, arena_, bytes);
  }

 private:
  bool move(Transfer transfer, uint64_t offset, char* buffer, ssize_t bytes) const {
    const auto at = static_cast<off_t>(offset);
    return bytes == (transfer == Transfer::ToDisk ? ::pwrite(disk_, buffer, bytes, at)
                                                  : ::pread(disk_, buffer, bytes, at));
  }

  int terminal_;
  int disk_;
  uint64_t diskBytes_;
  char* arena_;
  uint64_t bytes_;
};

// Input raises a signal, since asking for it after every page would cost more than the page.
bool prepare(int terminal) {
  termios settings{};
  if (::tcgetattr(terminal, &settings) != 0) return false;
  ::cfmakeraw(&settings);
  std::signal(SIGIO, [](int) { inputSignalled = 1; });
  return ::tcsetattr(terminal, TCSANOW, &settings) == 0 && ::fcntl(terminal, F_SETOWN, ::getpid()) == 0 &&
         ::fcntl(terminal, F_SETFL, O_ASYNC | O_NONBLOCK) == 0;
}

}  // namespace
}  // namespace vmfork::probe

int main(int argc, char** argv) {
  using namespace vmfork::probe;
  if (argc != 3 && argc != 4) return 2;
  const uint64_t bytes = std::strtoull(argv[2], nullptr, 10) << 20;
  const int terminal = ::open(argv[1], O_RDWR | O_NOCTTY);
  // Direct, or the guest's page cache would take the requests.
  const int disk = argc == 4 ? ::open(argv[3], O_RDWR | O_DIRECT) : -1;
  void* arena =
      ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (terminal < 0 || (argc == 4 && disk < 0) || arena == MAP_FAILED || !prepare(terminal)) {
    std::perror("vmfork-probe-linux");
    return 1;
  }
  LinuxProcess machine(terminal, disk, static_cast<char*>(arena), bytes);
  static State state{};
  announce(state);
  for (;;) {
    if (step(state, machine, 0) == Activity::Idle) machine.awaitInput();
  }
}
