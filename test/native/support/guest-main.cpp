// vmfork-test-guest SOCKET LOW_PAGES HIGH_PAGES
// Hands two regions to a fault server as Firecracker does, then reads, writes and discards them to order.
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstdio>
#include <string>
#include <thread>
#include <vector>

#include "guest-protocol.hpp"
#include "pages/geometry.hpp"

namespace vmfork::test {
namespace {

struct Region {
  std::byte* start;
  uint64_t offset;
  uint64_t bytes;
};
using Regions = std::array<Region, 2>;

void require(bool succeeded, const char* what) {
  if (succeeded) return;
  std::perror(what);
  ::_exit(1);
}

// The later region gets the lower address, and a gap parts them.
Regions mapRegions(uint64_t lowBytes, uint64_t highBytes) {
  constexpr uint64_t kGap = 3 * kPageBytes;
  void* mapped = ::mmap(nullptr, lowBytes + kGap + highBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(mapped != MAP_FAILED, "mmap");
  auto* start = static_cast<std::byte*>(mapped);
  return {{{start + highBytes + kGap, 0, lowBytes}, {start, lowBytes, highBytes}}};
}

// It is left blocking, which the server has to change.
int openUserfault() {
  constexpr int kUserModeOnly = 1;
  auto fd = static_cast<int>(::syscall(SYS_userfaultfd, 0));
  if (fd < 0) fd = ::ioctl(::open("/dev/userfaultfd", O_RDWR), _IO(0xAA, 0x00), 0);
  if (fd < 0) fd = static_cast<int>(::syscall(SYS_userfaultfd, kUserModeOnly));
  uffdio_api api{.api = UFFD_API, .features = UFFD_FEATURE_EVENT_REMOVE, .ioctls = 0};
  require(fd >= 0 && ::ioctl(fd, UFFDIO_API, &api) == 0, "userfaultfd");
  return fd;
}

void shakeHands(const std::string& path, const Regions& regions) {
  const int userfault = openUserfault();
  std::string text;
  for (const Region& region : regions) {
    const auto address = reinterpret_cast<uint64_t>(region.start);
    uffdio_register request{{address, region.bytes}, UFFDIO_REGISTER_MODE_MISSING, 0};
    require(::ioctl(userfault, UFFDIO_REGISTER, &request) == 0, "UFFDIO_REGISTER");
    text += text.empty() ? "[" : ",";
    text += R"({"base_host_virt_addr":)" + std::to_string(address) + R"(,"size":)" +
            std::to_string(region.bytes) + R"(,"offset":)" + std::to_string(region.offset) +
            R"(,"page_size":4096})";
  }
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  const int connection = ::socket(AF_UNIX, SOCK_STREAM, 0);
  require(::connect(connection, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0, "connect");
  require(sendWithDescriptors(connection, text + "]", {&userfault, 1}), "sendmsg");
}

// Bytes pass through a buffer, since an ordinary user's userfaultfd serves no fault of the kernel's.
void obey(const Order& order, const Region& region, std::byte* buffer) {
  const uint64_t end = std::min(order.offset + order.bytes, region.offset + region.bytes);
  for (uint64_t at = std::max(order.offset, region.offset); at < end;) {
    std::byte* memory = region.start + (at - region.offset);
    if (order.kind == Order::Kind::Discard) {
      return require(::madvise(memory, end - at, MADV_DONTNEED) == 0, "madvise");
    }
    // One page at a time, because memcpy takes long ranges in an order of its own.
    const uint64_t bytes = std::min(end - at, kPageBytes - at % kPageBytes);
    std::byte* copy = buffer + (at - order.offset);
    order.kind == Order::Kind::Read ? std::memcpy(copy, memory, bytes) : std::memcpy(memory, copy, bytes);
    at += bytes;
  }
}

[[noreturn]] void runVcpu(int socket, const Regions& regions) {
  std::vector<std::byte> buffer;
  for (Order order{}; receiveAll(socket, &order, sizeof order);) {
    buffer.resize(order.bytes + 1);
    if (order.kind == Order::Kind::Write && !receiveAll(socket, buffer.data(), order.bytes)) break;
    for (const Region& region : regions) obey(order, region, buffer.data());
    if (!sendAll(socket, buffer.data(), order.kind == Order::Kind::Read ? buffer.size() : 1)) break;
  }
  ::_exit(0);
}

}  // namespace
}  // namespace vmfork::test

int main(int count, char** words) {
  using namespace vmfork::test;
  if (count != 4) return 2;
  const auto bytesOf = [](const char* pages) { return vmfork::bytesIn(std::strtoul(pages, nullptr, 10)); };
  const Regions regions = mapRegions(bytesOf(words[2]), bytesOf(words[3]));
  shakeHands(words[1], regions);
  for (int vcpu = 1; vcpu < kVcpus; ++vcpu) std::thread(runVcpu, kFirstVcpuFd + vcpu, regions).detach();
  runVcpu(kFirstVcpuFd, regions);
}
