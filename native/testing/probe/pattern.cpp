#include "testing/probe/pattern.hpp"

#include "testing/probe/machine.hpp"

namespace vmfork::probe {
namespace {

constexpr uint32_t kPageWords = kPageBytes / 4;

uint32_t mix(uint32_t value) {
  value = (value ^ value >> 16) * 0x85EBCA6B;
  value = (value ^ value >> 13) * 0xC2B2AE35;
  return value ^ value >> 16;
}

uint32_t positionOf(uint64_t offset) {
  return static_cast<uint32_t>(offset / 4) * kGolden;
}

// Positions repeat every 16 GiB, so the key tells those stretches apart.
uint32_t keyOf(uint64_t offset, uint32_t seed) {
  return mix(seed + static_cast<uint32_t>(offset >> 34) * kGolden);
}

}  // namespace

void fillWords(uint32_t* words, uint64_t bytes, uint64_t offset, uint32_t seed) {
  const uint32_t key = keyOf(offset, seed);
  const uint32_t mask = seed == 0 ? 0 : ~0U;
  uint32_t position = positionOf(offset);
  for (uint64_t index = 0; index < bytes / 4; ++index, position += kGolden) {
    words[index] = mix(position ^ key) & mask;
  }
}

void checksumWords(const uint32_t* words, uint64_t bytes, uint64_t offset, Checksum& checksum) {
  auto [sum, parity] = checksum;
  uint32_t position = positionOf(offset) + keyOf(offset, 1);
  for (uint64_t index = 0; index < bytes / 4; ++index, position += kGolden) {
    const uint32_t mixed = mix(words[index] + position);
    sum += mixed;
    parity ^= mixed;
  }
  checksum = {sum, parity};
}

void addToPage(uint32_t* words, uint32_t amount) {
  for (uint32_t index = 0; index < kPageWords; ++index) words[index] += amount;
}

bool isFilledPagePlus(const uint32_t* words, uint64_t offset, uint32_t seed, uint32_t amount) {
  const uint32_t key = keyOf(offset, seed);
  uint32_t position = positionOf(offset);
  uint32_t differences = 0;
  for (uint32_t index = 0; index < kPageWords; ++index, position += kGolden) {
    differences |= words[index] ^ (mix(position ^ key) + amount);
  }
  return differences == 0;
}

// Each round permutes the numbers below a power of two. Repeating until one fits permutes those below count.
uint32_t shuffled(uint32_t index, uint32_t count, uint32_t seed) {
  const int bits = 32 - __builtin_clz(count);
  const uint32_t mask = ~0U >> (32 - bits);
  do {
    for (uint32_t round = 1; round <= 3; ++round) {
      index = (index * kGolden + mix(seed + round * kGolden)) & mask;
      index ^= index >> (bits + 1) / 2;
    }
  } while (index >= count);
  return index;
}

}  // namespace vmfork::probe
