#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <utility>

#include "os/descriptor.hpp"

namespace vmfork::agent {

// One stream of a command: the bytes from offset `start` to `end` that no reader has released yet.
class Output {
 public:
  static constexpr size_t kCapacity = size_t{1} << 20;

  explicit Output(Descriptor source) : source_(std::move(source)) {}

  uint64_t start() const { return start_; }
  uint64_t end() const { return start_ + bytes_.size(); }
  size_t size() const { return bytes_.size(); }
  bool isFull() const { return size() >= kCapacity; }
  // Negative once nothing more will be added.
  int source() const { return source_.get(); }

  // Reads once, which may overshoot the capacity by a pipe's worth. Returns whether there was anything.
  bool fill();
  // Takes what the source holds right now, and gives the source away.
  Descriptor finish();

  std::string copy(uint64_t from, size_t maxBytes) const;
  void release(uint64_t upTo);
  // Makes room by losing the oldest bytes.
  void dropExcess();
  uint64_t takeDroppedCount() { return std::exchange(dropped_, 0); }

 private:
  Descriptor source_;
  std::deque<char> bytes_;
  uint64_t start_ = 0;
  uint64_t dropped_ = 0;
};

// Reads once and returns the bytes, if any. Closes the source at its end.
std::string_view readOrClose(Descriptor& source);

}  // namespace vmfork::agent
