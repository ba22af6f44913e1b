#pragma once

#include "os/outcome.hpp"
#include "os/scheduler.hpp"
#include "pages/ancestry.hpp"
#include "pages/pending-layer.hpp"

namespace vmfork {

using ImagePtr = std::shared_ptr<Image>;

// The bytes of a guest's memory at one instant. They never change, but where they are does: an image
// starts as a pending layer over the image below, and settles into one page map when that is drained.
class Image {
 public:
  explicit Image(PageMapPtr map);
  // Drains while anyone holds the result, and is cancelled otherwise. It stands back for `delay` first.
  static ImagePtr capture(ImagePtr below, std::shared_ptr<PageSource> source, LayerTarget target,
                          Scheduler& scheduler, Clock::duration delay = {});
  ~Image();

  uint32_t pages() const { return pages_; }
  void read(PageRange range, PageBuffer out) const;

  // Null until the image has settled.
  PageMapPtr map() const { return state().map; }
  // The map, or a throw that says why there is none.
  PageMapPtr requireMap() const;
  bool hasFailed() const { return state().failure.has_value(); }
  Outcome& settled() { return settled_; }
  Ancestry& ancestry() { return ancestry_; }
  // Bytes that the drain wrote.
  uint64_t writtenBytes() const { return writtenBytes_; }

  // These act on the work that this image still waits for, and on no other image's.
  Scheduler::Token hurry(Scheduler& scheduler) const;
  void standBack(Clock::duration duration) const;
  void standBackAnew(Clock::duration duration) const;
  // A number that changes as that work goes on.
  uint64_t progress() const;

  // Merges layers of a settled image into a new one. Images above it wait, and then build on the result.
  static void compact(const ImagePtr& image, std::vector<LayerPtr> layers, std::string directory,
                      Scheduler& scheduler, Outcome::Listener done);

 private:
  class DrainJob;
  class CompactJob;

  struct State {
    PageMapPtr map;
    std::shared_ptr<PendingLayer> pending;
    ImagePtr below;
    Outcome::Failure failure;
  };

  Image(uint32_t pages, State state) : pages_(pages), state_(std::move(state)) {}
  State state() const;
  template <typename Visit>
  void forEachJobGroup(Visit visit) const;
  State replaceState(State next);
  void fail(const Error& error);

  const uint32_t pages_;
  mutable std::mutex mutex_;
  State state_;
  Outcome settled_;
  Ancestry ancestry_;
  const JobGroupPtr jobs_ = std::make_shared<JobGroup>();
  std::atomic<uint64_t> writtenBytes_ = 0;
};

}  // namespace vmfork
