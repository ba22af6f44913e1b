#include "pages/image.hpp"

#include <utility>

#include "pages/compaction.hpp"

namespace vmfork {

namespace {

// A drain waits this long for a descriptor, since its failure would end the children.
constexpr auto kShortageTimeout = std::chrono::seconds(30);

}  // namespace

class Image::DrainJob : public Job {
 public:
  DrainJob(const ImagePtr& image, Scheduler& scheduler) : image_(image), scheduler_(scheduler) {}

  Next step() override {
    const ImagePtr image = image_.lock();
    if (!image) return Next::Done;
    try {
      return drain(image);
    } catch (...) {
      const Error error = currentError();
      // The image below has had its own time to wait.
      const ImagePtr below = image->state().below;
      if (below && !below->hasFailed() && outlasts(error)) return Next::RetrySoon;
      image->fail(error);
      return Next::Done;
    }
  }

 private:
  // Only opening the file can meet a shortage of descriptors, and nothing has been written by then.
  bool outlasts(const Error& error) {
    if (error.errorNumber() != EMFILE && error.errorNumber() != ENFILE) return false;
    if (!shortageEnd_) {
      scheduler_.report("opening the file of a drain, which is tried again", error);
      shortageEnd_ = Clock::now() + kShortageTimeout;
    }
    return Clock::now() < *shortageEnd_;
  }

  Next drain(const ImagePtr& image) {
    const State state = image->state();
    const PageMapPtr below = state.below->requireMap();
    const LayerPtr layer = state.pending->drainSome(*below);
    if (!layer) return Next::Step;
    const PageMapPtr map = below->with({&layer, 1});
    auto untidy = unnamedWorthMerging(*map);

    image->writtenBytes_ = layer->file().status().st_size;
    image->replaceState({.map = map, .pending = {}, .below = {}, .failure = {}});
    state.pending->source().onSettled(image);
    if (!untidy.empty()) {
      // A failure leaves the image as it is, and the next capture tries again.
      const auto done = [&report = scheduler_.report](const Outcome::Failure& failure) {
        if (failure) report("merging layers", *failure);
      };
      compact(image, std::move(untidy), state.pending->target().directory(), scheduler_, done);
    }
    image->settled_.decide({});
    return Next::Done;
  }

  std::weak_ptr<Image> image_;
  Scheduler& scheduler_;
  std::optional<Clock::time_point> shortageEnd_;
};

class Image::CompactJob : public Job {
 public:
  CompactJob(const ImagePtr& image, std::vector<LayerPtr> layers, std::string directory,
             Outcome::Listener done)
      : image_(image), merge_(std::move(layers), std::move(directory)), done_(std::move(done)) {}

  Next step() override {
    Outcome::Failure failure;
    try {
      if (const ImagePtr image = image_.lock(); image && !merge(*image)) return Next::Step;
    } catch (...) {
      failure = currentError();
    }
    done_(failure);
    return Next::Done;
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
                        Scheduler& scheduler, Clock::duration delay) {
  const uint32_t pages = below->pages();
  JobGroupPtr after = below->jobs_;
  auto pending = std::make_shared<PendingLayer>(std::move(source), pages, std::move(target));
  ImagePtr image(new Image(pages, {.map = {}, .pending = pending, .below = std::move(below), .failure = {}}));
  image->jobs_->standBack(delay);
  scheduler.add(std::make_unique<DrainJob>(image, scheduler), image->jobs_, std::move(after));
  return image;
}

void Image::compact(const ImagePtr& image, std::vector<LayerPtr> layers, std::string directory,
                    Scheduler& scheduler, Outcome::Listener done) {
  auto job = std::make_unique<CompactJob>(image, std::move(layers), std::move(directory), std::move(done));
  scheduler.add(std::move(job), image->jobs_, nullptr);
}

// A drain waits for those below it, and the lowest for any merge of the image that it builds on.
template <typename Visit>
void Image::forEachJobGroup(Visit visit) const {
  visit(jobs_);
  for (ImagePtr lower = state().below; lower; lower = lower->state().below) visit(lower->jobs_);
}

Scheduler::Token Image::hurry(Scheduler& scheduler) const {
  std::vector<JobGroupPtr> groups;
  forEachJobGroup([&](const JobGroupPtr& group) { groups.push_back(group); });
  return scheduler.hurry(std::move(groups));
}

void Image::standBack(Clock::duration duration) const {
  forEachJobGroup([&](const JobGroupPtr& group) { group->standBack(duration); });
}

void Image::standBackAnew(Clock::duration duration) const {
  forEachJobGroup([&](const JobGroupPtr& group) { group->standBackAnew(duration); });
}

uint64_t Image::progress() const {
  uint64_t steps = 0;
  forEachJobGroup([&](const JobGroupPtr& group) { steps += group->steps(); });
  return steps;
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
