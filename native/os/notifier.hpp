#pragma once

#include <sys/types.h>

#include <array>
#include <cstdint>
#include <functional>
#include <mutex>

#include "os/descriptor.hpp"

namespace vmfork {

// Our end of the seccomp filter in launcher/filter.hpp: the calls that it names wait until we answer.
class Notifier {
 public:
  struct Call {
    uint64_t id = 0;
    pid_t thread = 0;
    int number = 0;
    std::array<uint64_t, 2> arguments{};
  };
  // Returns whether it has answered the call, or will. If not, or if it throws, the call goes ahead.
  using Handler = std::function<bool(const Call&)>;

  explicit Notifier(Descriptor fd) : fd_(std::move(fd)) {}

  int fd() const { return fd_.get(); }
  void setHandler(Handler handler);
  // Takes one waiting call. Returns false once no process is left that could make one.
  bool serve();

  // An answer to a thread that has died does nothing.
  void proceed(const Call& call) const;
  // The call returns zero without having run.
  void skip(const Call& call) const;
  // Gives the caller a copy of a descriptor of ours, and returns its number there.
  int lend(const Call& call, int descriptor) const;

 private:
  void answer(const Call& call, uint32_t flags) const;

  const Descriptor fd_;
  std::mutex mutex_;
  Handler handler_;
};

}  // namespace vmfork
