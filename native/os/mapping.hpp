#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

#include "os/error.hpp"

namespace vmfork {

// Owns a private, writable mapping: of a file, which is then copy-on-write, or of fresh memory.
class Mapping {
 public:
  explicit Mapping(size_t size, int fd = -1, uint64_t offset = 0) : size_(size) {
    const int flags = MAP_PRIVATE | MAP_NORESERVE | (fd < 0 ? MAP_ANONYMOUS : 0);
    void* address = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, fd, static_cast<off_t>(offset));
    if (address == MAP_FAILED) throw systemError("mmap", "");
    data_ = static_cast<std::byte*>(address);
    // Keeps child_process from copying these page tables.
    ::madvise(data_, size_, MADV_DONTFORK);
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() { ::munmap(data_, size_); }

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  std::byte* data_ = nullptr;
  size_t size_;
};

}  // namespace vmfork
