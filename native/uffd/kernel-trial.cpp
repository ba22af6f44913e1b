#include "uffd/kernel-trial.hpp"

#include <array>
#include <future>

#include "pages/shared-pages.hpp"
#include "uffd/userfault.hpp"

namespace vmfork {
namespace {

void require(bool holds, const std::string& ability) {
  if (holds) return;
  throw Error("SHARING_UNAVAILABLE", "This kernel cannot " + ability + ". Shared memory needs Linux 6.4.");
}

bool mapsProtected(const Userfault& userfault, AddressRange range) {
  try {
    return userfault.map(range, true).result == Userfault::Result::Done;
  } catch (const Error& error) {
    if (error.errorNumber() != EINVAL) throw;
    return false;
  }
}

}  // namespace

void tryKernelSharing() {
  constexpr PageRange kPages{0, 2};
  std::array<std::byte, bytesIn(kPages.count)> bytes{std::byte{1}};
  SharedPages shared(kPages.count);
  shared.stock(kPages, {bytes.data(), 0});
  const Mapping mapping(bytes.size(), shared.readOnlyFd());
  const auto start = reinterpret_cast<Address>(mapping.data());
  const Userfault userfault = Userfault::create();
  require(userfault.watch({start, bytes.size()}, Userfault::Faults::Minor), "report minor faults");
  require(mapsProtected(userfault, {start, kPageBytes}), "map a shared page write-protected");

  // Nobody serves these faults, so both accesses must fail, and neither may wait.
  const File memory = File::openForWriting("/proc/self/mem");
  auto accesses = std::async(std::launch::async, [&] {
    char byte = 0;
    return ::pwrite(memory.fd(), &byte, 1, static_cast<off_t>(start)) < 0 &&
           ::pread(memory.fd(), &byte, 1, static_cast<off_t>(start + kPageBytes)) < 0 && errno == EIO;
  });
  std::array<uffd_msg, 1> event{};
  while (accesses.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
    if (!userfault.readEvents(event).empty()) userfault.unwatch({start, bytes.size()});
  }
  require(accesses.get(), "refuse a remote access to a shared page that is protected or unmapped");
}

}  // namespace vmfork
