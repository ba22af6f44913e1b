#include "agent/output.hpp"

#include <algorithm>

#include "agent/system.hpp"

namespace vmfork::agent {

std::string_view readOrClose(Descriptor& source) {
  constexpr size_t kPipeBytes = size_t{64} << 10;
  if (!source) return {};
  try {
    const auto bytes = readSome(source.get(), kPipeBytes, "a command's output");
    if (bytes && bytes->empty()) source.reset();
    return bytes.value_or("");
  } catch (const Error&) {
    // A terminal ends with EIO.
    source.reset();
    return {};
  }
}

bool Output::fill() {
  const std::string_view bytes = readOrClose(source_);
  bytes_.insert(bytes_.end(), bytes.begin(), bytes.end());
  return !bytes.empty();
}

Descriptor Output::finish() {
  // A program can grow its pipe to this size, and whatever it left running can write without end.
  constexpr size_t kLargestPipeBytes = size_t{1} << 20;
  const uint64_t limit = end() + kLargestPipeBytes;
  while (end() <= limit && fill()) continue;
  return std::move(source_);
}

std::string Output::copy(uint64_t from, size_t maxBytes) const {
  if (from < start_ || from > end()) throw Error("GUEST_PROTOCOL", "That part of the output is not held.");
  std::string piece(std::min<uint64_t>(maxBytes, end() - from), '\0');
  const auto first = bytes_.begin() + static_cast<ptrdiff_t>(from - start_);
  std::copy(first, first + std::ssize(piece), piece.data());
  return piece;
}

void Output::release(uint64_t upTo) {
  const uint64_t count = std::clamp(upTo, start_, end()) - start_;
  bytes_.erase(bytes_.begin(), bytes_.begin() + static_cast<ptrdiff_t>(count));
  start_ += count;
}

void Output::dropExcess() {
  if (size() <= kCapacity) return;
  dropped_ += size() - kCapacity;
  release(end() - kCapacity);
}

}  // namespace vmfork::agent
