#include "uffd/graft.hpp"

#include <sys/syscall.h>

namespace vmfork {
namespace {

// Freeing a large file, or a large part of one, takes the kernel a while.
template <typename Object>
std::shared_ptr<Object> endingOnJanitor(Engine& engine, std::unique_ptr<Object> object) {
  Object* raw = object.get();
  return {raw, [&engine, owner = std::shared_ptr<Object>(std::move(object))](Object*) mutable {
            engine.dispose(std::move(owner));
          }};
}

std::shared_ptr<Share> shareOf(Engine& engine, Image& image, uint32_t siblings) {
  const auto make = [&] { return endingOnJanitor(engine, std::make_unique<SharedPages>(image.pages())); };
  Ancestry::Choice choice = image.ancestry().choose(image.pages(), siblings, make);
  return endingOnJanitor(engine, std::make_unique<Share>(std::move(choice), image.pages()));
}

}  // namespace

Graft::Graft(Engine& engine, std::shared_ptr<Process> process, Image& image, uint32_t siblings)
    : process_(std::move(process)),
      share_(shareOf(engine, image, siblings)),
      memory_(File::openForReading("/proc/" + std::to_string(process_->pid()) + "/mem")),
      tracee_(*process_) {}

void Graft::sendHandshake(const Notifier::Call& call) {
  // It keeps the descriptor, which shows it no more than its mapping does.
  theirFd_ = process_->notifier()->lend(call, share_->pages()->readOnlyFd());
  process_->notifier()->proceed(call);
  if (const long sent = tracee_.awaitReturn(); sent < 0) {
    throw systemError("sendmsg", "the userfaultfd handshake", static_cast<int>(-sent));
  }
}

GuestReader::Shared Graft::mapOver(const Layout& layout) {
  for (const Layout::Region& region : layout.regions()) {
    map(region.addresses(), PROT_READ | PROT_WRITE, MAP_FIXED, theirFd_, bytesIn(region.pages.first));
  }
  const Address canaries = map({0, GuestReader::kCanaryBytes}, PROT_READ, MAP_ANONYMOUS, -1, 0);
  return {share_, std::move(memory_), canaries, std::make_shared<PrivatePages>(process_, layout)};
}

Address Graft::map(AddressRange range, int protection, int flags, int fd, uint64_t offset) {
  const long result = tracee_.call(SYS_mmap, {range.start, range.bytes, static_cast<uint64_t>(protection),
                                              static_cast<uint64_t>(flags | MAP_PRIVATE | MAP_NORESERVE),
                                              static_cast<uint64_t>(fd), offset});
  if (result < 0) throw systemError("mmap", "shared guest memory", static_cast<int>(-result));
  return result;
}

}  // namespace vmfork
