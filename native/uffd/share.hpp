#pragma once

#include "pages/image.hpp"

namespace vmfork {

// One guest's use of shared pages. Only the thread whose turn it is to serve its faults changes it.
class Share {
 public:
  Share(Ancestry::Choice choice, uint32_t imagePages);
  Share(const Share&) = delete;
  Share& operator=(const Share&) = delete;
  ~Share();

  const SharedPagesPtr& pages() const { return pages_; }
  bool uses(BlockNumber block) const { return used_.has(block); }
  bool isChanged(BlockNumber block) const { return changed_.has(block); }

  // Returns whether the file holds the block, and then keeps it there.
  bool tryUse(BlockNumber block);
  // Which pages of a block the file has as `image` has them. It stocks an unchanged block that it lacks,
  // but only if the guest has nothing of its own there, which a later capture would have put into `image`.
  PageMask offer(BlockNumber block, const Image& image, bool isUntouched);
  // Lets go of those blocks in the range that pass the test.
  void release(PageRange range, const std::function<bool(BlockNumber)>& test);

 private:
  const SharedPagesPtr pages_;
  const BlockSet changed_;
  const PageRange whole_;
  BlockSet used_;
};

}  // namespace vmfork
