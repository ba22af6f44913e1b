#include "pages/checksum.hpp"

#include <nmmintrin.h>

#include "pages/geometry.hpp"

namespace vmfork {
namespace {

constexpr uint32_t kAllOnes = UINT32_MAX;

uint64_t wordAt(const std::byte* address) {
  uint64_t word = 0;
  std::memcpy(&word, address, sizeof word);
  return word;
}

// The instruction takes three cycles but can start on every one, so four pages cost little more than one.
__attribute__((target("sse4.2"))) void checksumFourPages(const std::byte* pages, uint32_t* out) {
  uint64_t a = kAllOnes, b = kAllOnes, c = kAllOnes, d = kAllOnes;
  for (const std::byte* word = pages; word < pages + kPageBytes; word += sizeof(uint64_t)) {
    a = _mm_crc32_u64(a, wordAt(word));
    b = _mm_crc32_u64(b, wordAt(word + bytesIn(1)));
    c = _mm_crc32_u64(c, wordAt(word + bytesIn(2)));
    d = _mm_crc32_u64(d, wordAt(word + bytesIn(3)));
  }
  for (const uint64_t sum : {a, b, c, d}) *out++ = ~static_cast<uint32_t>(sum);
}

}  // namespace

__attribute__((target("sse4.2"))) uint32_t checksum(std::span<const std::byte> bytes) {
  uint64_t wide = kAllOnes;
  for (; bytes.size() >= sizeof wide; bytes = bytes.subspan(sizeof wide)) {
    wide = _mm_crc32_u64(wide, wordAt(bytes.data()));
  }
  auto sum = static_cast<uint32_t>(wide);
  for (const std::byte byte : bytes) sum = _mm_crc32_u8(sum, static_cast<uint8_t>(byte));
  return ~sum;
}

void checksumPages(const std::byte* pages, std::span<uint32_t> out) {
  size_t page = 0;
  for (; page + 4 <= out.size(); page += 4) checksumFourPages(pages + bytesIn(page), &out[page]);
  for (; page < out.size(); ++page) out[page] = checksum({pages + bytesIn(page), kPageBytes});
}

}  // namespace vmfork
