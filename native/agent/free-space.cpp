#include "agent/free-space.hpp"

#include <linux/fsmap.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include <array>
#include <span>

#include "os/error.hpp"

namespace vmfork::agent {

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
    const std::array<uint64_t, 2> range{start, end - start};
    reply.body.append(reinterpret_cast<const char*>(range.data()), sizeof range);
  }
  if (head->fmh_entries == kMaxRecords) reply.fields.number("next", static_cast<int64_t>(end));
  return reply;
}

}  // namespace vmfork::agent
