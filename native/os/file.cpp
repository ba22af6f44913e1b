#include "os/file.hpp"

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#include <climits>
#include <cstdlib>
#include <vector>

#include "os/error.hpp"

namespace vmfork {
namespace {

constexpr mode_t kPrivate = 0600;
constexpr size_t kCopyBytes = size_t{1} << 20;

}  // namespace

File File::openForReading(const std::string& path) {
  // Without O_NONBLOCK a FIFO at this path would hold the thread for ever.
  File file(check(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK), "open", path.c_str()), path);
  if (!S_ISREG(file.status().st_mode)) {
    throw Error("INVALID_FILE", path + " is not a regular file. Name a memory file or a layer.");
  }
  return file;
}

File File::openForWriting(const std::string& path) {
  return {check(::open(path.c_str(), O_RDWR | O_CLOEXEC | O_NONBLOCK), "open", path.c_str()), path};
}

File File::adopt(Descriptor fd) {
  std::string name(PATH_MAX, '\0');
  const std::string self = "/proc/self/fd/" + std::to_string(fd.get());
  name.resize(check(::readlink(self.c_str(), name.data(), name.size()), "readlink", self.c_str()));
  return {fd.release(), std::move(name)};
}

File File::create(const std::string& path) {
  const int fd = ::open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, kPrivate);
  return {check(fd, "creation", path.c_str()), path};
}

File File::createUnnamed(const std::string& directory) {
  const std::string name = "a file in " + directory;
  const int fd = ::open(directory.c_str(), O_RDWR | O_TMPFILE | O_CLOEXEC, kPrivate);
  if (fd >= 0 || errno != EOPNOTSUPP) return {check(fd, "creation", name.c_str()), name};

  std::string path = directory + "/.vmfork-XXXXXX";
  File file(check(::mkostemp(path.data(), O_CLOEXEC), "creation", name.c_str()), name);
  ::unlink(path.c_str());
  return file;
}

File File::createInMemory(const char* name) {
  return {check(::memfd_create(name, MFD_CLOEXEC), "memfd_create"), name};
}

struct stat File::status() const {
  struct stat status {};
  check(::fstat(fd(), &status), "fstat", name_.c_str());
  return status;
}

bool File::readAt(uint64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const auto read = [&] { return ::pread(fd(), out.data(), out.size(), static_cast<off_t>(offset)); };
    const size_t count = check(retryInterrupted(read), "read", name_.c_str());
    if (count == 0) return false;
    out = out.subspan(count);
    offset += count;
  }
  return true;
}

void File::writeAt(uint64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const auto write = [&] { return ::pwrite(fd(), bytes.data(), bytes.size(), static_cast<off_t>(offset)); };
    const size_t count = check(retryInterrupted(write), "write", name_.c_str());
    bytes = bytes.subspan(count);
    offset += count;
  }
}

void File::writeAt(uint64_t offset, std::span<const iovec> pieces) const {
  if (pieces.empty()) return;
  const ssize_t written =
      ::pwritev(fd(), pieces.data(), static_cast<int>(pieces.size()), static_cast<off_t>(offset));
  // Whatever that left is written piece by piece, which also reports the error.
  size_t skip = std::max<ssize_t>(written, 0);
  for (const iovec& piece : pieces) {
    const size_t done = std::min(skip, piece.iov_len);
    writeAt(offset + done,
            std::span(static_cast<const std::byte*>(piece.iov_base), piece.iov_len).subspan(done));
    skip -= done;
    offset += piece.iov_len;
  }
}

void File::resize(uint64_t size) const {
  check(::ftruncate(fd(), static_cast<off_t>(size)), "ftruncate", name_.c_str());
}

void File::allocate(uint64_t offset, uint64_t length) const {
  ::fallocate(fd(), 0, static_cast<off_t>(offset), static_cast<off_t>(length));
}

void File::sync() const {
  check(::fsync(fd()), "fsync", name_.c_str());
}

void File::discard(uint64_t offset, uint64_t length) const {
  ::fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
              static_cast<off_t>(length));
}

void File::forEachExtent(const std::function<void(uint64_t, uint64_t)>& visit) const {
  for (off_t end = 0;;) {
    const off_t start = ::lseek(fd(), end, SEEK_DATA);
    if (start < 0 && errno == ENXIO) return;
    check(start, "lseek", name_.c_str());
    end = check(::lseek(fd(), start, SEEK_HOLE), "lseek", name_.c_str());
    visit(start, end);
  }
}

void File::publishAs(const std::string& path, bool durable) const {
  if (durable) sync();
  if (linkAs(path)) return;

  // A file that is on another file system, or has lost its last name, cannot be linked.
  const std::string staging = path + ".partial";
  const File copy = create(staging);
  try {
    cloneInto(copy);
    if (durable) copy.sync();
    check(::link(staging.c_str(), path.c_str()), "link", path.c_str());
  } catch (...) {
    ::unlink(staging.c_str());
    throw;
  }
  ::unlink(staging.c_str());
}

bool File::linkAs(const std::string& path) const {
  const std::string self = "/proc/self/fd/" + std::to_string(fd());
  if (::linkat(AT_FDCWD, self.c_str(), AT_FDCWD, path.c_str(), AT_SYMLINK_FOLLOW) == 0) return true;
  if (errno == EXDEV || errno == ENOENT || errno == EPERM) return false;
  throw systemError("link", path);
}

std::optional<uint64_t> File::cloneInto(const File& target, const Cancelled& cancelled) const {
  if (::ioctl(target.fd(), FICLONE, fd()) == 0) return std::nullopt;
  target.resize(status().st_size);
  uint64_t copied = 0;
  std::vector<std::byte> buffer(kCopyBytes);
  forEachExtent([&](uint64_t start, uint64_t end) {
    for (uint64_t offset = start; offset < end; offset += kCopyBytes) {
      if (cancelled) throw aborted();
      const auto piece = std::span(buffer).first(std::min<uint64_t>(kCopyBytes, end - offset));
      if (!readAt(offset, piece)) throw Error("LAYER_DAMAGED", name_ + " shrank while it was being copied.");
      target.writeAt(offset, piece);
    }
    copied += end - start;
  });
  return copied;
}

void appendPiece(std::vector<iovec>& pieces, const std::byte* start, size_t bytes) {
  if (!pieces.empty() && static_cast<std::byte*>(pieces.back().iov_base) + pieces.back().iov_len == start) {
    pieces.back().iov_len += bytes;
  } else {
    pieces.push_back({const_cast<std::byte*>(start), bytes});
  }
}

std::string directoryOf(const std::string& path) {
  const size_t slash = path.rfind('/');
  return slash == std::string::npos ? "." : path.substr(0, std::max<size_t>(slash, 1));
}

Descriptor tryLock(const std::string& path, bool shared) {
  Descriptor file(check(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK), "open", path.c_str()));
  if (::flock(file.get(), (shared ? LOCK_SH : LOCK_EX) | LOCK_NB) == 0) return file;
  if (errno == EWOULDBLOCK) return {};
  throw systemError("flock", path);
}

}  // namespace vmfork
