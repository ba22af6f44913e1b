#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "os/error.hpp"
#include "pages/geometry.hpp"

namespace vmfork::test {

using Bytes = std::vector<std::byte>;

// SplitMix64. Unlike the standard distributions, it gives the same numbers with every library.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t next();
  uint32_t below(size_t bound) { return static_cast<uint32_t>(next() % bound); }
  bool oneIn(uint32_t count) { return below(count) == 0; }
  Bytes bytes(size_t count);
  Bytes pages(uint32_t count) { return bytes(bytesIn(count)); }
  // Not empty, and at most `longest` pages.
  PageRange range(uint32_t imagePages, uint32_t longest);
  // A few bytes changed, added, repeated or removed. New ones come mostly from `alphabet`.
  std::string mutate(std::string text, std::string_view alphabet);

 private:
  uint64_t state_;
};

// Seeds are fixed, and move by GTEST_RANDOM_SEED where that is set.
uint64_t seedOf(uint32_t round);

// Under a sanitizer this is many times quicker than the constructor, which goes byte by byte.
Bytes filled(size_t count, uint8_t value);
Bytes zeroPages(uint32_t count);
Bytes slice(const Bytes& memory, PageRange range);
void overwrite(Bytes& memory, size_t offset, const Bytes& bytes);

// Names the first difference, where EXPECT_EQ would print megabytes.
testing::AssertionResult sameBytes(const Bytes& actual, const Bytes& expected);

// The code of the Error that a call throws, or "none".
template <typename Call>
std::string codeOf(Call call) {
  try {
    call();
    return "none";
  } catch (const Error& error) {
    return error.code();
  }
}

}  // namespace vmfork::test
