#pragma once

#include "uffd/private-pages.hpp"

namespace vmfork {

// Which of an image's shared guests first wrote to each block. A write fault names only the block, and that
// guest's page table tells the pages.
class FirstWriters {
 public:
  // Notes that a guest is about to write to a block. Returns whether a sibling did so first.
  bool note(BlockNumber block, const std::shared_ptr<PrivatePages>& guest);
  // The pages of a noted block that its first writer has written by now.
  PageMask pagesIn(BlockNumber block);

 private:
  struct Writer {
    std::weak_ptr<PrivatePages> guest;
    PageMask pages = 0;  // at the last look
  };

  std::mutex mutex_;
  std::unordered_map<BlockNumber, Writer> writers_;
};

}  // namespace vmfork
