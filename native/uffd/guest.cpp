#include "uffd/guest.hpp"

namespace vmfork {

std::shared_ptr<Guest> Guest::start(Engine& engine, std::shared_ptr<Process> process, Userfault userfault,
                                    Layout layout, ImagePtr image, const GuestOptions& options,
                                    std::optional<GuestReader::Shared> shared) {
  std::shared_ptr<Share> share = shared ? shared->share : nullptr;
  image->standBackAnew(Engine::kLoadTime);
  std::shared_ptr<Guest> guest(new Guest(engine, std::move(process), std::move(userfault), std::move(layout),
                                         std::move(image), options, std::move(shared)));
  guest->watchCalls();
  const std::lock_guard lock(guest->lifeMutex_);
  guest->faultWatch_ = engine.poller.watch(guest->userfault_.fd(),
                                           [guest, share = std::move(share)] { return guest->serve(); });
  if (guest->process_->isSelf()) return guest;
  try {
    // A userfaultfd does not report that its process has ended.
    engine.poller.watchOnce(guest->process_->exitFd(), [guest] { guest->finish(); });
  } catch (...) {
    engine.poller.forget(guest->faultWatch_);
    throw;
  }
  return guest;
}

Guest::Guest(Engine& engine, std::shared_ptr<Process> process, Userfault userfault, Layout layout,
             ImagePtr image, const GuestOptions& options, std::optional<GuestReader::Shared> shared)
    : engine_(engine),
      process_(std::move(process)),
      userfault_(std::move(userfault)),
      layout_(std::move(layout)),
      fillPages_(options.fillPages),
      protectsAhead_(options.protectsAhead),
      whyUntracked_(startTracking(options.tracksWrites, shared.has_value())),
      whyNotShared_(options.whyNotShared),
      account_(std::make_shared<SetAsideAccount>(options.budget ? options.budget : engine.defaultBudget())),
      sharedPages_(shared ? shared->share->pages() : nullptr),
      trail_(options.trail),
      share_(shared ? shared->share.get() : nullptr),
      reader_(std::make_shared<GuestReader>(process_, layout_, std::move(shared))),
      captures_(std::move(image), account_),
      pages_(userfault_, layout_, captures_, captures_.base()->pages(), whyUntracked_.empty(), counters_),
      prefetcher_(pages_, options.trail),
      follower_(trail_ ? &trail_->blocks : nullptr) {
  if (share_ != nullptr && !whyUntracked_.empty()) {
    throw Error("SHARING_UNAVAILABLE", "This guest's memory cannot be shared: " + whyUntracked_ + ".");
  }
}

std::string Guest::startTracking(bool wanted, bool isShared) const {
  if (!wanted) return "it is served with track: false";
  if (!process_->allowsReading()) {
    return "this process may not read its memory (run both as one user with kernel.yama.ptrace_scope at "
           "most 1, or grant CAP_SYS_PTRACE)";
  }
  for (const Layout::Region& region : layout_.regions()) {
    if (!userfault_.watch(region.addresses(),
                          isShared ? Userfault::Faults::Minor : Userfault::Faults::Writes)) {
      return "this kernel's userfaultfd cannot write-protect (use Linux 6.1 or newer)";
    }
  }
  return "";
}

void Guest::close(const Outcome::Failure& failure) {
  {
    const std::lock_guard lock(lifeMutex_);
    if (closing_.exchange(true)) return;
    failure_ = failure;
  }
  if (!process_->isSelf()) return process_->kill();
  // Our own process cannot be killed, and a thread of it may be waiting for a page.
  unwatch();
  finish();
}

void Guest::unwatch() const {
  for (const Layout::Region& region : layout_.regions()) userfault_.unwatch(region.addresses());
}

void Guest::finish() {
  Outcome::Failure failure;
  {
    const std::lock_guard lock(lifeMutex_);
    closing_ = true;
    failure = failure_;
    engine_.poller.forget(faultWatch_);
  }
  std::unique_lock lock(mutex_);
  ImagePtr image = captures_.close();
  const std::shared_ptr<GuestReader> reader = std::move(reader_);
  lock.unlock();
  // A thread that copies ahead may be in a fault, which nobody would serve any more.
  if (const auto own = reader ? reader->privatePages() : nullptr; own && own->isCopying()) unwatch();
  engine_.dispose(std::move(image));
  closed_.decide(failure);
}

}  // namespace vmfork
