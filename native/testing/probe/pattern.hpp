#pragma once

#include <cstdint>

// The probe's arithmetic. lib/testing/twins.ts must give the same results.
// A span of words starts at an arena offset and stays within one page.
namespace vmfork::probe {

constexpr uint32_t kGolden = 0x9E3779B1;

struct Checksum {
  uint32_t sum;
  uint32_t parity;
};

void fillWords(uint32_t* words, uint64_t bytes, uint64_t offset, uint32_t seed);
void checksumWords(const uint32_t* words, uint64_t bytes, uint64_t offset, Checksum& checksum);

void addToPage(uint32_t* words, uint32_t amount);
bool isFilledPagePlus(const uint32_t* words, uint64_t offset, uint32_t seed, uint32_t amount);

// Where `index` lands in a shuffle of the numbers below `count`.
uint32_t shuffled(uint32_t index, uint32_t count, uint32_t seed);

}  // namespace vmfork::probe
