#pragma once

#include <memory>
#include <span>

#include "os/error.hpp"
#include "pages/block-set.hpp"

namespace vmfork {

class Image;

// Some pages of one block, and where to put them.
struct BlockRequest {
  BlockNumber block = 0;
  PageMask pages = 0;
  PageBuffer out;
};

// Where the pages of a capture are until they reach its layer: in a running guest, or in a scratch file.
class PageSource {
 public:
  virtual ~PageSource() = default;

  // The pages that may differ from the image below. The answer never changes.
  virtual PageMask pagesIn(BlockNumber block) const = 0;
  // Copies some of those. Returns false, having copied nothing of use, once the block is released.
  virtual bool read(BlockNumber block, PageMask pages, PageBuffer out) = 0;
  // The same for the drain, whose blocks are not released yet. A source may do it more cheaply in one go.
  virtual void readAll(std::span<const BlockRequest> requests) {
    for (const auto& [block, pages, out] : requests) read(block, pages, out);
  }

  // The layer now has every block before `end`.
  virtual void releaseBefore(BlockNumber /*end*/) {}
  // The last call: one of these two.
  virtual void onSettled(const std::shared_ptr<Image>& /*image*/) {}
  virtual void onAbandoned(const Error& /*reason*/) {}
};

}  // namespace vmfork
