#include "uffd/userfault.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include <array>
#include <string_view>

#include "os/error.hpp"

namespace vmfork {
namespace {

// Headers before Linux 5.11 and 6.1 lack these.
constexpr int kUserModeOnly = 1;
constexpr unsigned long kNewFromDevice = _IO(0xAA, 0x00);
constexpr uint64_t kContinueProtected = 2;  // UFFDIO_CONTINUE_MODE_WP, from Linux 6.4

Descriptor openUserfault() {
  constexpr int kFlags = O_CLOEXEC | O_NONBLOCK;
  if (const Descriptor device(::open("/dev/userfaultfd", O_RDWR | O_CLOEXEC)); device) {
    if (Descriptor fd(::ioctl(device.get(), kNewFromDevice, kFlags)); fd) return fd;
  }
  for (const int flags : {kFlags, kFlags | kUserModeOnly}) {
    if (Descriptor fd(static_cast<int>(::syscall(SYS_userfaultfd, flags))); fd) return fd;
  }
  if (errno == EMFILE || errno == ENFILE || errno == ENOMEM) throw systemError("userfaultfd", "");
  throw Error("USERFAULTFD_UNAVAILABLE",
              "This process may not use userfaultfd. Give it access to /dev/userfaultfd, or use 'mapped'.",
              "userfaultfd", errno);
}

bool isUserfault(int fd) {
  std::array<char, 64> target{};
  const std::string link = "/proc/self/fd/" + std::to_string(fd);
  return ::readlink(link.c_str(), target.data(), target.size() - 1) > 0 &&
         std::string_view(target.data()) == "anon_inode:[userfaultfd]";
}

Userfault::Result resultOfFailure(const char* ioctl) {
  if (errno == EEXIST) return Userfault::Result::Present;
  if (errno == EAGAIN) return Userfault::Result::Changing;
  if (errno == ESRCH || errno == ENOENT) return Userfault::Result::Gone;
  throw systemError(ioctl, "guest memory");
}

}  // namespace

Userfault Userfault::create() {
  Userfault userfault(openUserfault());
  uffdio_api api{.api = UFFD_API, .features = 0, .ioctls = 0};
  check(::ioctl(userfault.fd(), UFFDIO_API, &api), "UFFDIO_API");
  return userfault;
}

Userfault::Userfault(Descriptor descriptor) : fd_(std::move(descriptor)) {
  if (!isUserfault(fd())) {
    throw Error("HANDSHAKE_FAILED",
                "The descriptor in the handshake is not a userfaultfd. Only Firecracker "
                "should connect to this socket.");
  }
  check(::fcntl(fd(), F_SETFL, O_NONBLOCK), "fcntl");
}

bool Userfault::watch(AddressRange range, Faults faults) const {
  const bool writes = faults != Faults::Missing;
  uffdio_register request{.range = {range.start, range.bytes},
                          .mode = UFFDIO_REGISTER_MODE_MISSING | (writes ? UFFDIO_REGISTER_MODE_WP : 0),
                          .ioctls = 0};
  if (faults == Faults::Minor) request.mode |= UFFDIO_REGISTER_MODE_MINOR;
  if (::ioctl(fd(), UFFDIO_REGISTER, &request) == 0) return true;
  if (writes && errno == EINVAL) return false;
  throw systemError("UFFDIO_REGISTER", "guest memory");
}

void Userfault::unwatch(AddressRange range) const {
  uffdio_range request{range.start, range.bytes};
  ::ioctl(fd(), UFFDIO_UNREGISTER, &request);
}

std::span<const uffd_msg> Userfault::readEvents(std::span<uffd_msg> buffer) const {
  const ssize_t bytes = ::read(fd(), buffer.data(), buffer.size_bytes());
  if (bytes < 0 && (errno == EAGAIN || errno == EINTR)) return {};
  return buffer.first(check(bytes, "read", "a userfaultfd") / sizeof(uffd_msg));
}

Userfault::Copied Userfault::copy(AddressRange to, const std::byte* from, bool writeProtect) const {
  uffdio_copy request{.dst = to.start,
                      .src = reinterpret_cast<uintptr_t>(from),
                      .len = to.bytes,
                      .mode = writeProtect ? UFFDIO_COPY_MODE_WP : 0,
                      .copy = 0};
  if (::ioctl(fd(), UFFDIO_COPY, &request) == 0 || request.copy > 0) {
    return {Result::Done, static_cast<size_t>(request.copy)};
  }
  return {resultOfFailure("UFFDIO_COPY"), 0};
}

Userfault::Copied Userfault::map(AddressRange to, bool writeProtect) const {
  uffdio_continue request{
      .range = {to.start, to.bytes}, .mode = writeProtect ? kContinueProtected : 0, .mapped = 0};
  if (::ioctl(fd(), UFFDIO_CONTINUE, &request) == 0 || request.mapped > 0) {
    return {Result::Done, static_cast<size_t>(request.mapped)};
  }
  return {resultOfFailure("UFFDIO_CONTINUE"), 0};
}

Userfault::Result Userfault::setProtection(AddressRange range, bool writeProtect, bool wakes) const {
  uffdio_writeprotect request{.range = {range.start, range.bytes},
                              .mode = writeProtect ? UFFDIO_WRITEPROTECT_MODE_WP : 0};
  if (!wakes) request.mode |= UFFDIO_WRITEPROTECT_MODE_DONTWAKE;
  if (::ioctl(fd(), UFFDIO_WRITEPROTECT, &request) == 0) return Result::Done;
  return resultOfFailure("UFFDIO_WRITEPROTECT");
}

void Userfault::wake(AddressRange range) const {
  uffdio_range request{range.start, range.bytes};
  ::ioctl(fd(), UFFDIO_WAKE, &request);
}

}  // namespace vmfork
