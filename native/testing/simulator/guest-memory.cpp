#include "testing/simulator/guest-memory.hpp"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include <algorithm>

#include "testing/probe/machine.hpp"
#include "testing/simulator/files.hpp"
#include "testing/simulator/refusal.hpp"
#include "testing/simulator/sockets.hpp"

namespace vmfork::simulator {
namespace {

using probe::kPageBytes;

// Spelt out because older headers lack them.
constexpr unsigned long kNewUserfaultfd = _IO(0xAA, 0);
constexpr int kUserModeOnly = 1;

Descriptor createUserfaultfd() {
  constexpr int kFlags = O_CLOEXEC | O_NONBLOCK;
  const Descriptor device(::open("/dev/userfaultfd", O_RDWR | O_CLOEXEC));
  long fd = device ? ::ioctl(device.get(), kNewUserfaultfd, kFlags) : -1;
  if (fd < 0) fd = ::syscall(SYS_userfaultfd, kFlags);
  if (fd < 0) fd = ::syscall(SYS_userfaultfd, kFlags | kUserModeOnly);
  if (fd < 0) throw Refusal("Failed to UFFD object: " + osError());
  return Descriptor(static_cast<int>(fd));
}

}  // namespace

// The spare page at the end keeps two regions from being adjacent.
GuestMemory::Region::Region(uint64_t offset, uint64_t bytes, int fd)
    : offset(offset), bytes(bytes), mapping(bytes + kPageBytes, fd, fd < 0 ? 0 : offset) {
  ::mprotect(mapping.data() + bytes, kPageBytes, PROT_NONE);
}

GuestMemory::GuestMemory(const Options& options, const Release& release)
    : bytes_(options.bytes),
      discardsByRemapping_(options.source.kind == MemorySource::Kind::File ||
                           (options.source.kind == MemorySource::Kind::Uffd && !release.isAtLeast(11))),
      dirty_(options.tracksDirtyPages ? bytes_ / kPageBytes / 64 : 0) {
  Descriptor file;
  if (options.source.kind == MemorySource::Kind::File) {
    file = inContext("Error creating guest memory from file",
                     [&] { return openFile(options.source.path, O_RDONLY); });
    if (sizeOf(file) < bytes_) throw Refusal("The memory file is shorter than the guest's memory");
  }
  const uint64_t lowBytes = std::min(bytes_, uint64_t{release.isAtLeast(13) ? 3072U : 3328U} << 20);
  regions_.emplace_back(0, lowBytes, file.get());
  if (bytes_ > lowBytes) regions_.emplace_back(lowBytes, bytes_ - lowBytes, file.get());
  if (options.source.kind == MemorySource::Kind::Uffd) handOver(options, release);
}

void GuestMemory::handOver(const Options& options, const Release& release) {
  userfaultfd_ = createUserfaultfd();
  uffdio_api api{.api = UFFD_API, .features = 0, .ioctls = 0};
  if (options.hasBalloon || release.isAtLeast(12)) api.features = UFFD_FEATURE_EVENT_REMOVE;
  check(::ioctl(userfaultfd_.get(), UFFDIO_API, &api), "UFFDIO_API");

  std::string message;
  for (const Region& region : regions_) {
    const auto base = reinterpret_cast<uint64_t>(region.mapping.data());
    uffdio_register range{.range = {base, region.bytes}, .mode = UFFDIO_REGISTER_MODE_MISSING, .ioctls = 0};
    check(::ioctl(userfaultfd_.get(), UFFDIO_REGISTER, &range), "UFFDIO_REGISTER");
    message += message.empty() ? '[' : ',';
    message += R"({"base_host_virt_addr":)" + std::to_string(base) + R"(,"size":)" +
               std::to_string(region.bytes) + R"(,"offset":)" + std::to_string(region.offset);
    message +=
        release.isAtLeast(12) ? R"(,"page_size":4096,"page_size_kib":4096})" : R"(,"page_size_kib":4096})";
  }
  handshake_ =
      inContext("Failed to connect to UDS Unix stream", [&] { return connectTo(options.source.path); });
  if (!sendText(handshake_, message + ']', userfaultfd_.get())) {
    throw Refusal("Failed to sends file descriptor: " + osError());
  }
  if (!release.isAtLeast(12)) handshake_.reset();
}

std::byte* GuestMemory::addressOf(uint64_t offset) const {
  const Region& region = offset < regions_.front().bytes ? regions_.front() : regions_.back();
  return region.mapping.data() + (offset - region.offset);
}

std::byte* GuestMemory::writable(uint64_t offset) {
  const uint64_t page = offset / kPageBytes;
  if (tracksDirtyPages()) dirty_[page / 64].fetch_or(uint64_t{1} << page % 64, std::memory_order_relaxed);
  return addressOf(offset);
}

void GuestMemory::discard(uint64_t offset, uint64_t bytes) {
  std::byte* start = addressOf(offset);
  // Dropping a private copy of a file's page would bring back the file's bytes, not zeros.
  constexpr int kFlags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  if (discardsByRemapping_ && ::mmap(start, bytes, PROT_READ | PROT_WRITE, kFlags, -1, 0) == MAP_FAILED) {
    throw systemError("mmap", "");
  }
  check(::madvise(start, bytes, MADV_DONTNEED), "madvise");
}

void GuestMemory::unmap() const {
  for (const Region& region : regions_) ::munmap(region.mapping.data(), region.bytes);
}

std::vector<unsigned char> GuestMemory::pagesOfDiff() const {
  std::vector<unsigned char> pages(bytes_ / kPageBytes);
  if (tracksDirtyPages()) {
    for (size_t page = 0; page < pages.size(); ++page) pages[page] = dirty_[page / 64] >> page % 64 & 1;
    return pages;
  }
  for (const Region& region : regions_) {
    check(::mincore(region.mapping.data(), region.bytes, &pages[region.offset / kPageBytes]), "mincore");
  }
  return pages;
}

void GuestMemory::forgetDirtyPages() {
  for (std::atomic<uint64_t>& word : dirty_) word.store(0, std::memory_order_relaxed);
}

}  // namespace vmfork::simulator
