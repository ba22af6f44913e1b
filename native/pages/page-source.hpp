#pragma once

#include <memory>

#include "os/error.hpp"
#include "pages/block-set.hpp"

namespace vmfork {

class Image;

// Where the pages of a capture are until they reach its layer: in a running guest, or in a scratch file.
class PageSource {
 public:
  virtual ~PageSource() = default;

  // The pages that may differ from the image below. The answer never changes.
  virtual PageMask pagesIn(BlockNumber block) const = 0;
  // Copies some of those. Returns false, having copied nothing of use, once the block is released.
  virtual bool read(BlockNumber block, PageMask pages, PageBuffer out) = 0;

  // The layer now has every block before `end`.
  virtual void releaseBefore(BlockNumber /*end*/) {}
  // The last call: one of these two.
  virtual void onSettled(const std::shared_ptr<Image>& /*image*/) {}
  virtual void onAbandoned(const Error& /*reason*/) {}
};

}  // namespace vmfork
