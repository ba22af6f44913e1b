#pragma once

#include <atomic>

#include "pages/layer.hpp"

// A layer whose file is still being filled in. Its presence file has a byte for each slot, which is set once
// the slot is there, so that every process with the two files sees the progress of the others.
namespace vmfork {

class PresenceFetcher : public LayerFetcher {
 public:
  using Request = std::function<void(Slot first, uint32_t count, Outcome::Listener done)>;

  // `onUnused` is called when the layer is freed, and must not throw.
  PresenceFetcher(std::shared_ptr<const File> presence, uint32_t slots, Request request,
                  std::function<void()> onUnused);
  PresenceFetcher(const PresenceFetcher&) = delete;
  PresenceFetcher& operator=(const PresenceFetcher&) = delete;
  ~PresenceFetcher() override { onUnused_(); }

  const std::shared_ptr<const File>& presence() const { return presence_; }
  bool has(Slot first, uint32_t count) const override;
  void fetch(Slot first, uint32_t count, Outcome::Listener done) override {
    request_(first, count, std::move(done));
  }

 private:
  const std::shared_ptr<const File> presence_;
  const uint32_t slots_;
  const Request request_;
  const std::function<void()> onUnused_;
  mutable std::atomic<bool> isWhole_ = false;
};

// Checks a page for each of the slots, and writes them to the layer's file. A damaged one keeps all of them
// out.
void fillSlots(const Layer& layer, std::span<const Slot> slots, std::span<const std::byte> pages);
void markPresent(const File& presence, std::span<const Slot> slots);

}  // namespace vmfork
