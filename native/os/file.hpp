#pragma once

#include <sys/stat.h>
#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "os/descriptor.hpp"
#include "os/threads.hpp"

namespace vmfork {

// An open file, with the name that its errors show. Every method is safe on any thread.
class File {
 public:
  static File openForReading(const std::string& path);
  static File openForWriting(const std::string& path);
  // For a descriptor that another process has sent.
  static File adopt(Descriptor fd);
  // Refuses a path that exists.
  static File create(const std::string& path);
  // A file with no name: the kernel frees it with its last descriptor, also after a crash.
  static File createUnnamed(const std::string& directory);
  static File createInMemory(const char* name);

  int fd() const { return fd_.get(); }
  const std::string& name() const { return name_; }
  struct stat status() const;

  // Returns false when the file ends before `out` is full.
  [[nodiscard]] bool readAt(uint64_t offset, std::span<std::byte> out) const;
  void writeAt(uint64_t offset, std::span<const std::byte> bytes) const;
  void writeAt(uint64_t offset, std::span<const iovec> pieces) const;
  void resize(uint64_t size) const;
  // Only a hint: the write that follows reports any failure.
  void allocate(uint64_t offset, uint64_t length) const;
  void sync() const;
  // Gives the blocks back, where the file system can. The bytes are undefined afterwards.
  void discard(uint64_t offset, uint64_t length) const;

  // Calls back with the start and exclusive end of each stretch that is not a hole.
  void forEachExtent(const std::function<void(uint64_t, uint64_t)>& visit) const;

  // Makes the same bytes appear at `path`, whole or not at all: by a link, or else by a copy.
  void publishAs(const std::string& path, bool durable) const;
  // Gives an empty file the same bytes. Returns how many were copied, or nothing if they are now shared.
  std::optional<uint64_t> cloneInto(const File& target, const Cancelled& cancelled = false) const;

 private:
  File(int fd, std::string name) : fd_(fd), name_(std::move(name)) {}
  bool linkAs(const std::string& path) const;

  Descriptor fd_;
  std::string name_;
};

// The kernel locks and walks page tables once for each piece, so one that continues the last is joined to it.
void appendPiece(std::vector<iovec>& pieces, const std::byte* start, size_t bytes);

std::string directoryOf(const std::string& path);

// Locks a file or directory for as long as the result is open. It is empty if somebody else has the lock.
Descriptor tryLock(const std::string& path, bool shared);

}  // namespace vmfork
