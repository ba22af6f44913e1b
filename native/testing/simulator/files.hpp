#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "os/descriptor.hpp"

// Files opened with Firecracker's flags, which fail with its words. os/file.hpp is stricter about both.
namespace vmfork::simulator {

Descriptor openFile(const std::string& path, int flags);
uint64_t sizeOf(const Descriptor& file);
// Gives fewer bytes at the end of the file.
std::string readAt(const Descriptor& file, uint64_t offset, size_t bytes);
void writeAt(const Descriptor& file, uint64_t offset, std::span<const std::byte> bytes);
void resize(const Descriptor& file, uint64_t bytes);
void sync(const Descriptor& file);

}  // namespace vmfork::simulator
