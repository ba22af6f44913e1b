#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "os/outcome.hpp"
#include "os/process.hpp"
#include "pages/page-source.hpp"
#include "uffd/layout.hpp"
#include "uffd/set-aside.hpp"

namespace vmfork {

// The dirty pages of a guest at the instant of a freeze. They stay in the guest, write-protected, and a
// block is set aside only if the guest is about to change it. So the guest waits for no child, and for
// the drain only past its budget: readers copy without a lock, and check afterwards that the block was still
// protected.
class FrozenMemory : public PageSource {
 public:
  struct Contents {
    PageMask present = 0;
    PageMask zeros = 0;
  };
  using SettledListener = std::function<void(const FrozenMemory&, const std::shared_ptr<Image>&)>;

  FrozenMemory(std::shared_ptr<Process> process, Layout layout, BlockSet blocks,
               std::vector<Contents> contents, SettledListener onSettled);

  const BlockSet& blocks() const { return blocks_; }
  bool hasFailed() const;

  // Called before a block is unprotected. Returns the pages set aside, or nothing if there is no room for
  // them. A failure fails only the capture.
  std::optional<uint32_t> preserve(BlockNumber block, SetAsideAccount& account);
  // Fails the capture if it still needs pages that the guest has discarded.
  void lose(BlockNumber block, PageMask pages);

  PageMask pagesIn(BlockNumber block) const override {
    return contents_[block].present | contents_[block].zeros;
  }
  bool read(BlockNumber block, PageMask pages, PageBuffer out) override;
  void readAll(std::span<const BlockRequest> requests) override;
  void releaseBefore(BlockNumber end) override;
  void onSettled(const std::shared_ptr<Image>& image) override { onSettled_(*this, image); }
  void onAbandoned(const Error& reason) override;

 private:
  using Copy = SetAsideAccount::Block;
  struct Whereabouts {
    bool released = false;
    Copy copy;

    bool isInGuest() const { return !released && !copy; }
  };

  Whereabouts locate(BlockNumber block) const;
  bool needs(BlockNumber block) const;
  void readGuest(std::span<const BlockRequest> requests) const;
  bool finishRead(const BlockRequest& request) const;

  const std::shared_ptr<Process> process_;
  const Layout layout_;
  const BlockSet blocks_;
  const std::vector<Contents> contents_;
  const SettledListener onSettled_;

  mutable std::mutex mutex_;
  std::map<BlockNumber, Copy> copies_;
  BlockNumber releasedBefore_ = 0;
  Outcome::Failure failure_;
};

}  // namespace vmfork
