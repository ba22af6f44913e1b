#pragma once

#include <atomic>

#include "os/file.hpp"
#include "os/process.hpp"
#include "uffd/layout.hpp"

namespace vmfork {

// The pages that a guest with shared memory has to itself. Nothing here changes a byte of it.
class PrivatePages {
 public:
  PrivatePages(std::shared_ptr<Process> process, Layout layout);

  // Nothing once the process has gone.
  std::optional<PageMask> in(BlockNumber block) const;
  // Has the kernel make the copies that the first writes to these mapped, unprotected pages would. If one has
  // been reclaimed or protected meanwhile, that is a fault, so no fault thread may call this.
  void copy(BlockNumber block, PageMask pages);
  bool isCopying() const { return copiers_ > 0; }

 private:
  const std::shared_ptr<Process> process_;
  const Layout layout_;
  const File pagemap_;
  std::atomic<int> copiers_ = 0;
};

}  // namespace vmfork
