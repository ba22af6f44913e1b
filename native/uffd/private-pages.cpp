#include "uffd/private-pages.hpp"

#include <sys/mman.h>

#include <array>
#include <tuple>

namespace vmfork {
namespace {

// Bits of an entry in /proc/PID/pagemap.
constexpr uint64_t kEntryPresent = uint64_t{1} << 63;
constexpr uint64_t kEntryOfFile = uint64_t{1} << 61;

void* unreadablePage() {
  static void* const page = ::mmap(nullptr, kPageBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return page;
}

}  // namespace

PrivatePages::PrivatePages(std::shared_ptr<Process> process, Layout layout)
    : process_(std::move(process)),
      layout_(std::move(layout)),
      pagemap_(File::openForReading("/proc/" + std::to_string(process_->pid()) + "/pagemap")) {}

std::optional<PageMask> PrivatePages::in(BlockNumber block) const {
  const PageRange pages = PageRange::ofBlocks(block).within(layout_.regionOf(firstPageOf(block)).pages);
  std::array<uint64_t, kBlockPages> entries{};
  const uint64_t offset = layout_.addressesOf(pages).start / kPageBytes * sizeof(uint64_t);
  if (::pread(pagemap_.fd(), entries.data(), pages.count * sizeof(uint64_t), static_cast<off_t>(offset)) <= 0)
    return std::nullopt;
  PageMask found = 0;
  for (uint32_t index = 0; index < pages.count; ++index) {
    if ((entries[index] & (kEntryPresent | kEntryOfFile)) == kEntryPresent)
      found |= bitOf(pages.first + index);
  }
  return found;
}

// Linux has no call for this in another process. But process_vm_writev takes its target's pages for writing
// before it finds that its source cannot be read. A kernel that looked first would only make this useless.
void PrivatePages::copy(BlockNumber block, PageMask pages) {
  const iovec local{unreadablePage(), 1};
  ++copiers_;
  forEachRun(block, pages, [&](PageRange run) {
    const AddressRange target = layout_.addressesOf(run);
    const iovec remote{reinterpret_cast<void*>(target.start), target.bytes};
    std::ignore = ::process_vm_writev(process_->pid(), &local, 1, &remote, 1, 0);
  });
  --copiers_;
}

}  // namespace vmfork
