#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace vmfork {

// CRC-32C.
uint32_t checksum(std::span<const std::byte> bytes);

// The checksum of each of the consecutive pages at `pages`.
void checksumPages(const std::byte* pages, std::span<uint32_t> out);

}  // namespace vmfork
