#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "os/exit-hold.hpp"
#include "os/outcome.hpp"
#include "uffd/guest-reader.hpp"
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
    PageMask mapped = 0;  // those present ones that were filled from the shared file
  };
  using SettledListener = std::function<void(const FrozenMemory&, const std::shared_ptr<Image>&)>;

  // It keeps `hold`, which may be null, for as long as it needs the guest.
  FrozenMemory(std::shared_ptr<GuestReader> reader, ExitHold::Token hold, BlockSet blocks,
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
  void onSettled(const std::shared_ptr<Image>& image) override;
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

  const std::shared_ptr<GuestReader> reader_;
  const BlockSet blocks_;
  const std::vector<Contents> contents_;
  const SettledListener onSettled_;

  mutable std::mutex mutex_;
  ExitHold::Token hold_;
  std::map<BlockNumber, Copy> copies_;
  BlockNumber releasedBefore_ = 0;
  Outcome::Failure failure_;
};

}  // namespace vmfork
