#include "uffd/capture-chain.hpp"

#include <utility>

namespace vmfork {

ImagePtr CaptureChain::top(BlockSet& dirty) {
  ImagePtr top = base_;
  auto capture = captures_.begin();
  for (; capture != captures_.end(); ++capture) {
    ImagePtr image = capture->image.lock();
    if (!image || capture->frozen->hasFailed()) break;
    top = std::move(image);
  }
  for (auto lost = capture; lost != captures_.end(); ++lost) {
    dirty.addAll(lost->frozen->blocks());
    // From here on nothing is preserved for it, so it must not be read either.
    lost->frozen->onAbandoned({"CAPTURE_FAILED", "An earlier capture that this one builds on has failed."});
  }
  captures_.erase(capture, captures_.end());
  return top;
}

void CaptureChain::push(const ImagePtr& image, std::shared_ptr<FrozenMemory> frozen) {
  captures_.push_back({image, std::move(frozen), nullptr});
}

std::optional<uint32_t> CaptureChain::preserve(BlockNumber block) const {
  uint32_t total = 0;
  for (const Capture& capture : captures_) {
    const auto pages = capture.frozen->preserve(block, *account_);
    if (!pages) return std::nullopt;
    total += *pages;
  }
  return total;
}

void CaptureChain::hurry(Scheduler& scheduler) {
  for (Capture& capture : captures_) {
    if (capture.haste) continue;
    if (const ImagePtr image = capture.image.lock()) capture.haste = image->hurry(scheduler);
  }
}

void CaptureChain::lose(BlockNumber block, PageMask pages) const {
  for (const Capture& capture : captures_) capture.frozen->lose(block, pages);
}

ImagePtr CaptureChain::settle(const FrozenMemory& frozen, const ImagePtr& image) {
  if (captures_.empty() || captures_.front().frozen.get() != &frozen) return nullptr;
  captures_.erase(captures_.begin());
  return std::exchange(base_, image);
}

ImagePtr CaptureChain::close() {
  captures_.clear();
  return std::exchange(base_, nullptr);
}

}  // namespace vmfork
