#pragma once

#include "os/tracee.hpp"
#include "uffd/engine.hpp"
#include "uffd/guest-reader.hpp"

namespace vmfork {

// Has a loading Firecracker map shared pages privately over the anonymous memory that it has made for its
// guest. It stands still from its handshake until this object goes, and must be registered by then: a touch
// before that would not reach us. One thread does all of it.
class Graft {
 public:
  // The handshake's sendmsg must be waiting. A failure here leaves it so, and the process as it was.
  Graft(Engine& engine, std::shared_ptr<Process> process, Image& image, uint32_t siblings);

  // Lets that call run, and returns once the whole handshake can be read.
  void sendHandshake(const Notifier::Call& call);
  GuestReader::Shared mapOver(const Layout& layout);
  bool isStopped() const { return tracee_.isStopped(); }

 private:
  Address map(AddressRange range, int protection, int flags, int fd, uint64_t offset);

  const std::shared_ptr<Process> process_;
  std::shared_ptr<Share> share_;
  File memory_;
  Tracee tracee_;
  int theirFd_ = -1;
};

}  // namespace vmfork
