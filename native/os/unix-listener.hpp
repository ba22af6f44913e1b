#pragma once

#include <sys/types.h>

#include <atomic>
#include <string>

#include "os/descriptor.hpp"

namespace vmfork {

// A non-blocking Unix socket that only its owner may connect to. Its path may be of any length.
class UnixListener {
 public:
  // -1 keeps ours.
  struct Owner {
    uid_t uid = static_cast<uid_t>(-1);
    gid_t gid = static_cast<gid_t>(-1);
  };

  UnixListener(std::string path, Owner owner);
  ~UnixListener() { shutDown(); }

  int fd() const { return socket_.get(); }
  // Empty when nobody is waiting.
  Descriptor accept() const;
  // Removes the path and refuses new connections. Those that are queued can still be accepted.
  void shutDown();

 private:
  const std::string path_;
  Descriptor socket_;
  std::atomic<bool> open_ = true;
};

// The process at the other end, or 0 if it is in another pid namespace.
pid_t peerOf(int connection);
// A non-blocking connection.
Descriptor connectTo(const std::string& path);

}  // namespace vmfork
