#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "os/descriptor.hpp"

// Long work runs in a copy of the agent, which has only one thread to answer requests with.
namespace vmfork::agent {

// Where a helper writes its result. It waits while the host does not read, and throws once that has stopped.
class Outlet {
 public:
  explicit Outlet(int fd) : fd_(fd) {}

  int descriptor() const { return fd_; }
  void write(std::string_view bytes);
  void flush();

 private:
  int fd_;
  std::string buffer_;
};

using HelperWork = std::function<void(Outlet& outlet)>;

// Both are non-blocking.
struct Helper {
  Descriptor output;
  Descriptor status;
};

// `work` has none of the agent's descriptors. It starts in `directory`, if one is given.
Helper startHelper(const HelperWork& work, int directory = -1);
// For when the output has ended. Throws the helper's failure.
void checkHelper(const Descriptor& status);

}  // namespace vmfork::agent
