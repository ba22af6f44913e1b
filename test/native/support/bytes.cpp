#include "bytes.hpp"

namespace vmfork::test {

uint64_t Random::next() {
  uint64_t mixed = state_ += 0x9E37'79B9'7F4A'7C15;
  mixed = (mixed ^ mixed >> 30) * 0xBF58'476D'1CE4'E5B9;
  mixed = (mixed ^ mixed >> 27) * 0x94D0'49BB'1331'11EB;
  return mixed ^ mixed >> 31;
}

Bytes Random::bytes(size_t count) {
  Bytes result = filled((count + 7) / 8 * 8, 0);
  for (size_t at = 0; at < count; at += 8) {
    const uint64_t word = next();
    std::memcpy(&result[at], &word, sizeof word);
  }
  result.resize(count);
  return result;
}

PageRange Random::range(uint32_t imagePages, uint32_t longest) {
  return PageRange{below(imagePages), 1 + below(longest)}.within({0, imagePages});
}

std::string Random::mutate(std::string text, std::string_view alphabet) {
  for (uint32_t edits = 1 + below(3); edits > 0; --edits) {
    const size_t at = below(text.size() + 1);
    const char letter = oneIn(8) ? static_cast<char>(next()) : alphabet[below(alphabet.size())];
    switch (below(4)) {
      case 0:
        text.insert(at, 1, letter);
        break;
      case 1:
        text.erase(at, 1 + below(4));
        break;
      case 2:
        text.insert(at, text.substr(below(text.size() + 1), 12));
        break;
      default:
        text.replace(at, 1, 1, letter);
    }
  }
  return text;
}

uint64_t seedOf(uint32_t round) {
  return static_cast<uint64_t>(GTEST_FLAG_GET(random_seed)) << 32 | round;
}

Bytes filled(size_t count, uint8_t value) {
  const std::string text(count, static_cast<char>(value));
  const auto* bytes = reinterpret_cast<const std::byte*>(text.data());
  return {bytes, bytes + count};
}

Bytes zeroPages(uint32_t count) {
  return filled(bytesIn(count), 0);
}

Bytes slice(const Bytes& memory, PageRange range) {
  return {memory.data() + bytesIn(range.first), memory.data() + bytesIn(range.end())};
}

void overwrite(Bytes& memory, size_t offset, const Bytes& bytes) {
  std::memcpy(memory.data() + offset, bytes.data(), bytes.size());
}

testing::AssertionResult sameBytes(const Bytes& actual, const Bytes& expected) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " bytes in place of " << expected.size();
  }
  if (actual.empty() || std::memcmp(actual.data(), expected.data(), actual.size()) == 0) {
    return testing::AssertionSuccess();
  }
  const size_t at = std::mismatch(actual.begin(), actual.end(), expected.begin()).first - actual.begin();
  return testing::AssertionFailure() << "byte " << at % kPageBytes << " of page " << at / kPageBytes << " is "
                                     << static_cast<int>(actual[at]) << " in place of "
                                     << static_cast<int>(expected[at]);
}

}  // namespace vmfork::test
