#pragma once

#include "pages/image.hpp"
#include "uffd/frozen-memory.hpp"

namespace vmfork {

// A guest's settled image, and its captures that are still draining on top of it, oldest first.
// The chain does not keep a capture alive: one that nobody holds is cancelled. Guarded by the guest's lock.
class CaptureChain {
 public:
  CaptureChain(ImagePtr base, std::shared_ptr<SetAsideAccount> account)
      : base_(std::move(base)), account_(std::move(account)) {}

  // Absent pages are the same in every image of the chain, so this one serves faults. Null once closed.
  const ImagePtr& base() const { return base_; }

  bool isDraining() const { return !captures_.empty(); }
  // The image that the next capture sits on. Failed and cancelled captures hand their blocks back.
  ImagePtr top(BlockSet& dirty);
  void push(const ImagePtr& image, std::shared_ptr<FrozenMemory> frozen);

  // Returns the pages set aside, or nothing if the block must stay protected until there is room.
  std::optional<uint32_t> preserve(BlockNumber block) const;
  // Runs the drains at full speed until they end, since that is what makes room.
  void hurry(Scheduler& scheduler);
  void lose(BlockNumber block, PageMask pages) const;

  // These return the former base, to be freed outside the lock.
  ImagePtr settle(const FrozenMemory& frozen, const ImagePtr& image);
  ImagePtr close();

 private:
  struct Capture {
    std::weak_ptr<Image> image;
    std::shared_ptr<FrozenMemory> frozen;
    Scheduler::Token haste;
  };

  ImagePtr base_;
  const std::shared_ptr<SetAsideAccount> account_;
  std::vector<Capture> captures_;
};

}  // namespace vmfork
