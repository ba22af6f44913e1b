#include "agent/free-space.hpp"

#include <fcntl.h>
#include <linux/fsmap.h>
#include <linux/kernel-page-flags.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <bitset>
#include <span>

#include "os/descriptor.hpp"
#include "os/error.hpp"

namespace vmfork::agent {
namespace {

constexpr uint64_t kBlockPages = 16;
constexpr uint64_t kBlockBytes = kBlockPages * 4096;
constexpr size_t kBlocksPerRead = 256;

void appendRange(Reply& reply, uint64_t start, uint64_t end) {
  const std::array<uint64_t, 2> range{start, end - start};
  if (start < end) reply.body.append(reinterpret_cast<const char*>(range.data()), sizeof range);
}

// Gives nothing past the end of memory.
std::optional<std::bitset<kBlocksPerRead>> readFreeBlocks(const Descriptor& pageFlags, uint64_t first) {
  std::array<uint64_t, kBlocksPerRead * kBlockPages> flags{};
  const auto position = static_cast<off_t>(first * kBlockPages * sizeof(uint64_t));
  if (check(pread(pageFlags.get(), flags.data(), sizeof flags, position), "read", "kpageflags") == 0)
    return {};
  std::bitset<kBlocksPerRead> blocks;
  for (size_t block = 0; block < kBlocksPerRead; ++block) {
    blocks[block] = std::ranges::all_of(std::span(flags).subspan(block * kBlockPages, kBlockPages),
                                        [](uint64_t page) { return (page >> KPF_BUDDY & 1) != 0; });
  }
  return blocks;
}

}  // namespace

// Firecracker's block device takes no discards, so the host is told instead. ext4 answers from its allocator,
// which is right at once, without a sync.
Reply listFreeSpace(int fileSystem, const Request& request) {
  constexpr unsigned kMaxRecords = 4096;
  if (fileSystem < 0) return {};
  struct stat status {};
  check(fstat(fileSystem, &status), "fstat", "the disk");
  const uint64_t offset = request.number("offset");

  std::vector<uint64_t> storage(fsmap_sizeof(kMaxRecords) / sizeof(uint64_t));
  auto* head = reinterpret_cast<fsmap_head*>(storage.data());
  head->fmh_count = kMaxRecords;
  auto& [low, high] = head->fmh_keys;
  low.fmr_device = high.fmr_device = status.st_dev;
  low.fmr_physical = offset;
  high.fmr_physical = high.fmr_owner = high.fmr_offset = UINT64_MAX;
  high.fmr_flags = UINT32_MAX;
  check(ioctl(fileSystem, FS_IOC_GETFSMAP, head), "GETFSMAP", "the disk");

  Reply reply;
  uint64_t end = offset;
  for (const fsmap& record : std::span(head->fmh_recs, head->fmh_entries)) {
    const uint64_t start = std::max<uint64_t>(end, record.fmr_physical);
    end = std::max<uint64_t>(end, record.fmr_physical + record.fmr_length);
    if ((record.fmr_flags & FMR_OF_SPECIAL_OWNER) == 0 || record.fmr_owner != FMR_OWN_FREE || start >= end)
      continue;
    appendRange(reply, start, end);
  }
  if (head->fmh_entries == kMaxRecords) reply.fields.number("next", static_cast<int64_t>(end));
  return reply;
}

// The balloon reports free pages only seconds later, which a snapshot cannot wait for.
Reply listFreeMemory(const Request& request) {
  constexpr uint64_t kBlocksPerReply = 8192;
  const Descriptor pageFlags(open("/proc/kpageflags", O_RDONLY | O_CLOEXEC));
  if (!pageFlags) return {};
  const uint64_t start = (request.number("offset") + kBlockBytes - 1) / kBlockBytes;
  // The file goes on through the addresses of pmem devices, which lie hundreds of GiB further up.
  const uint64_t end = request.number("end") / kBlockBytes;
  Reply reply;
  for (uint64_t first = start; first < start + kBlocksPerReply; first += kBlocksPerRead) {
    if (first >= end) return reply;
    auto blocks = readFreeBlocks(pageFlags, first);
    if (!blocks) return reply;
    // The kernel answers without a lock, and can misjudge the neighbours of a page that is being taken.
    if (blocks->any()) *blocks &= readFreeBlocks(pageFlags, first).value_or(0);
    for (size_t block = 0; block < kBlocksPerRead; ++block) {
      const size_t from = block;
      while (block < kBlocksPerRead && (*blocks)[block]) ++block;
      appendRange(reply, (first + from) * kBlockBytes, (first + block) * kBlockBytes);
    }
  }
  reply.fields.number("next", static_cast<int64_t>((start + kBlocksPerReply) * kBlockBytes));
  return reply;
}

}  // namespace vmfork::agent
