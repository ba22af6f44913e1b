#pragma once

#include "os/process.hpp"
#include "pages/page-source.hpp"
#include "uffd/layout.hpp"
#include "uffd/private-pages.hpp"
#include "uffd/share.hpp"

namespace vmfork {

// Reads pages that were filled into a guest, on any thread, and never waits for a fault. It throws
// PARENT_LOST once their bytes have gone.
class GuestReader {
 public:
  // What a guest with shared memory takes. Reclaim may unmap its shared pages at any time.
  struct Shared {
    std::shared_ptr<Share> share;  // which keeps its pages in the file
    File memory;  // /proc/PID/mem, which fails on an absent page where process_vm_readv would wait
    Address canaries = 0;
    std::shared_ptr<PrivatePages> privatePages;
  };
  // Untouched address space. Each check takes one page of it, and no memory but its entry in a table.
  static constexpr uint64_t kCanaryBytes = uint64_t{1} << 38;

  // `mapped` says which of a block's pages were filled from the shared file.
  using MappedPages = std::function<PageMask(BlockNumber)>;

  GuestReader(std::shared_ptr<Process> process, Layout layout, std::optional<Shared> shared)
      : process_(std::move(process)), layout_(std::move(layout)), shared_(std::move(shared)) {}

  void read(std::span<const BlockRequest> requests, const MappedPages& mapped);
  // Around mapping reclaimed pages again. After a reap, that would put the file's bytes in place of private
  // ones.
  void beginRemap() { ++remapEdges_; }
  void endRemap() { ++remapEdges_; }
  // False from the moment at which the kernel starts to reap the memory of a dying process.
  bool isIntact();
  std::shared_ptr<PrivatePages> privatePages() const { return shared_ ? shared_->privatePages : nullptr; }

 private:
  void readPrivate(std::span<const BlockRequest> requests) const;
  bool readOrRecall(const Shared& shared, PageRange run, PageMask mapped, PageBuffer out) const;

  const std::shared_ptr<Process> process_;
  const Layout layout_;
  const std::optional<Shared> shared_;
  std::atomic<uint64_t> remapEdges_ = 0;  // odd during one
  std::atomic<uint64_t> checkedEdges_ = 0;
  std::atomic<uint64_t> usedCanaries_ = 0;
};

}  // namespace vmfork
