#include "pages/image.hpp"

#include <utility>

#include "pages/compaction.hpp"

namespace vmfork {

class Image::DrainJob : public Job {
 public:
  DrainJob(const ImagePtr& image, BackgroundWorker& worker) : image_(image), worker_(worker) {}

  bool step() override {
    const ImagePtr image = image_.lock();
    if (!image) return false;
    try {
      return drain(image);
    } catch (...) {
      image->fail(currentError());
      return false;
    }
  }

 private:
  bool drain(const ImagePtr& image) {
    const State state = image->state();
    const State below = state.below->state();
    if (below.failure) throw Error(*below.failure);
    if (!below.map || state.below->compactions_ > 0) return true;

    const LayerPtr layer = state.pending->drainSome(*below.map);
    if (!layer) return true;
    const PageMapPtr map = below.map->with({&layer, 1});
    auto untidy = layersWorthMerging(*map, [](const Layer& used) { return !used.hasName(); });

    image->writtenBytes_ = layer->file().status().st_size;
    image->replaceState({.map = map, .pending = {}, .below = {}, .failure = {}});
    state.pending->source().onSettled(image);
    if (!untidy.empty()) {
      // A failure leaves the image as it is, and the next capture tries again.
      compact(image, std::move(untidy), state.pending->target().directory(), worker_, [](const auto&) {});
    }
    image->settled_.decide({});
    return false;
  }

  std::weak_ptr<Image> image_;
  BackgroundWorker& worker_;
};

class Image::CompactJob : public Job {
 public:
  CompactJob(const ImagePtr& image, std::vector<LayerPtr> layers, std::string directory,
             Outcome::Listener done)
      : image_(image), merge_(std::move(layers), std::move(directory)), done_(std::move(done)) {}

  bool step() override {
    const ImagePtr image = image_.lock();
    Outcome::Failure failure;
    try {
      if (image && !merge(*image)) return true;
    } catch (...) {
      failure = currentError();
    }
    if (image) --image->compactions_;
    done_(failure);
    return false;
  }

 private:
  bool merge(Image& image) {
    const PageMapPtr map = image.requireMap();
    const LayerPtr merged = merge_.copySome(map);
    if (merged)
      image.replaceState({.map = map->with({&merged, 1}), .pending = {}, .below = {}, .failure = {}});
    return merged != nullptr;
  }

  std::weak_ptr<Image> image_;
  LayerMerge merge_;
  Outcome::Listener done_;
};

Image::Image(PageMapPtr map) : pages_(map->pages()) {
  state_.map = std::move(map);
  settled_.decide({});
}

ImagePtr Image::capture(ImagePtr below, std::shared_ptr<PageSource> source, LayerTarget target,
                        BackgroundWorker& worker) {
  const uint32_t pages = below->pages();
  auto pending = std::make_shared<PendingLayer>(std::move(source), pages, std::move(target));
  ImagePtr image(new Image(pages, {.map = {}, .pending = pending, .below = std::move(below), .failure = {}}));
  worker.add(std::make_unique<DrainJob>(image, worker));
  return image;
}

void Image::compact(const ImagePtr& image, std::vector<LayerPtr> layers, std::string directory,
                    BackgroundWorker& worker, Outcome::Listener done) {
  auto job = std::make_unique<CompactJob>(image, std::move(layers), std::move(directory), std::move(done));
  ++image->compactions_;
  worker.add(std::move(job));
}

Image::~Image() {
  if (state_.pending) fail({"CLOSED", "The capture was closed before it was drained."});
}

void Image::read(PageRange range, PageBuffer out) const {
  const State current = state();
  if (current.failure) throw Error(*current.failure);
  if (current.map) return current.map->read(range, out);

  PageRange inherited{range.first, 0};
  for (BlockNumber block = range.firstBlock(); block < range.endBlock(); ++block) {
    const PageMask wanted = range.maskIn(block);
    forEachRun(block, wanted & ~current.pending->read(block, wanted, out), [&](PageRange run) {
      if (run.first != inherited.end()) current.below->read(std::exchange(inherited, {run.first, 0}), out);
      inherited.count += run.count;
    });
  }
  if (inherited.count > 0) current.below->read(inherited, out);
}

PageMapPtr Image::requireMap() const {
  const State current = state();
  if (current.failure) throw Error(*current.failure);
  if (!current.map) throw Error("INVALID_STATE", "The image is still draining. Await `drained` first.");
  return current.map;
}

Image::State Image::state() const {
  const std::lock_guard lock(mutex_);
  return state_;
}

Image::State Image::replaceState(State next) {
  const std::lock_guard lock(mutex_);
  return std::exchange(state_, std::move(next));
}

void Image::fail(const Error& error) {
  const State old = replaceState({.map = {}, .pending = {}, .below = {}, .failure = error});
  if (old.pending) {
    old.pending->source().onAbandoned(error);
    old.pending->target().discard();
  }
  settled_.decide(error);
}

}  // namespace vmfork
