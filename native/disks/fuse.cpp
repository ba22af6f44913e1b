#include "disks/fuse.hpp"

#include <fcntl.h>

#include <charconv>

namespace vmfork::disks {
namespace {

// No name ever means another file, and no file changes its size.
constexpr uint64_t kCacheSeconds = uint64_t{365} * 24 * 3600;
constexpr uint32_t kProtocolMinor = 31;

// An answer that is part of the protocol, and no failure of a drive.
struct Refusal {
  int errorNumber;
};

}  // namespace

bool FuseSession::receive() {
  const ssize_t bytes = ::read(device_, request_.data(), request_.size());
  // ENOENT is a request that was withdrawn.
  if (bytes < 0 && (errno == EAGAIN || errno == EINTR || errno == ENOENT)) return false;
  requestBytes_ = check(bytes, "read", "/dev/fuse");
  return true;
}

// Older kernels send shorter bodies.
template <typename Body>
Body FuseSession::body() const {
  Body value{};
  std::memcpy(&value, &request_[sizeof(fuse_in_header)],
              std::min(sizeof value, requestBytes_ - sizeof(fuse_in_header)));
  return value;
}

template <typename Reply>
FuseSession::Bytes FuseSession::reply(const Reply& value) {
  std::memcpy(reply_.data(), &value, sizeof value);
  return std::span(reply_).first(sizeof value);
}

void FuseSession::answer() {
  fuse_in_header header{};
  std::memcpy(&header, request_.data(), sizeof header);
  if (header.opcode == FUSE_FORGET || header.opcode == FUSE_BATCH_FORGET || header.opcode == FUSE_INTERRUPT)
    return;

  fuse_out_header out{.len = sizeof out, .error = 0, .unique = header.unique};
  Bytes bytes;
  try {
    bytes = perform(header);
  } catch (const NotFetched& absent) {
    return park(absent);
  } catch (const Refusal& refusal) {
    out.error = -refusal.errorNumber;
  } catch (...) {
    const int errorNumber = currentError().errorNumber();
    out.error = errorNumber != 0 ? -errorNumber : -EIO;
  }
  out.len += bytes.size();
  const std::array<iovec, 2> pieces{
      {{&out, sizeof out}, {const_cast<std::byte*>(bytes.data()), bytes.size()}}};
  // ENOENT: whoever asked was killed.
  if (::writev(device_, pieces.data(), pieces.size()) < 0 && errno != ENOENT)
    throw systemError("write", "/dev/fuse");
}

void FuseSession::park(const NotFetched& absent) const {
  std::vector request(request_.data(), request_.data() + requestBytes_);
  absent.fetch(
      [device = device_, &control = control_, request = std::move(request)](const Outcome::Failure& failure) {
        FuseSession session(device, control);
        std::ranges::copy(request, session.request_.begin());
        session.requestBytes_ = request.size();
        session.failure_ = failure;
        session.answer();
      });
}

FuseSession::Bytes FuseSession::perform(const fuse_in_header& header) {
  switch (header.opcode) {
    case FUSE_READ:
    case FUSE_WRITE:
      return transfer(header);
    case FUSE_INIT: {
      fuse_init_out init{};
      init.major = FUSE_KERNEL_VERSION;
      init.minor = kProtocolMinor;
      init.flags = body<fuse_init_in>().flags & (FUSE_BIG_WRITES | FUSE_MAX_PAGES);
      init.max_write = kMaxWriteBytes;
      init.max_pages = kMaxWriteBytes / kPageBytes;
      return reply(init);
    }
    case FUSE_LOOKUP: {
      const auto name = body<std::array<char, 24>>();
      fuse_entry_out entry{};
      const auto [end, error] = std::from_chars(name.data(), name.data() + name.size() - 1, entry.nodeid);
      if (error != std::errc() || *end != '\0' || entry.nodeid == FUSE_ROOT_ID) throw Refusal{ENOENT};
      entry.entry_valid = entry.attr_valid = kCacheSeconds;
      entry.attr = attributesOf(entry.nodeid);
      return reply(entry);
    }
    case FUSE_GETATTR: {
      fuse_attr_out attributes{};
      attributes.attr_valid = kCacheSeconds;
      attributes.attr = attributesOf(header.nodeid);
      return reply(attributes);
    }
    case FUSE_OPEN: {
      const bool isShared = control_.drives().get(header.nodeid)->isShared();
      if (isShared && (body<fuse_open_in>().flags & O_ACCMODE) != O_RDONLY) throw Refusal{EROFS};
      // With a page cache, each child would keep its own copy, and a pause would have writes to flush.
      fuse_open_out opened{};
      opened.open_flags = isShared ? FOPEN_KEEP_CACHE : FOPEN_DIRECT_IO;
      return reply(opened);
    }
    case FUSE_LSEEK: {
      const auto seek = body<fuse_lseek_in>();
      const auto drive = control_.drives().get(header.nodeid);
      const uint64_t offset = drive->seek(seek.offset, seek.whence == SEEK_DATA);
      if ((seek.whence == SEEK_DATA ? offset : seek.offset) >= drive->size()) throw Refusal{ENXIO};
      return reply(fuse_lseek_out{offset});
    }
    case FUSE_STATFS:
      return reply(fuse_statfs_out{});
    case FUSE_RELEASE:
      return {};
    case FUSE_SETATTR:
      throw Refusal{EPERM};
    default:
      // The kernel then never asks again. So Firecracker's fsync in each pause succeeds without us, and a
      // layer is synced when it is kept. Serving FLUSH could make this process unkillable.
      throw Refusal{ENOSYS};
  }
}

FuseSession::Bytes FuseSession::transfer(const fuse_in_header& header) {
  const auto drive = control_.drives().get(header.nodeid);
  try {
    if (failure_) throw Error(*failure_);
    if (header.opcode == FUSE_READ) {
      const auto read = body<fuse_read_in>();
      return drive->read(read.offset, read.size, reply_);
    }
    const auto write = body<fuse_write_in>();
    drive->write(write.offset, std::span(request_).subspan(sizeof header + sizeof write, write.size));
    return reply(fuse_write_out{write.size, 0});
  } catch (const NotFetched&) {
    throw;
  } catch (...) {
    control_.complain(header.nodeid, currentError());
    throw;
  }
}

fuse_attr FuseSession::attributesOf(uint64_t node) const {
  fuse_attr attributes{};
  attributes.ino = node;
  attributes.nlink = 1;
  attributes.uid = ::geteuid();
  attributes.gid = ::getegid();
  attributes.mode = node == FUSE_ROOT_ID ? S_IFDIR | 0700 : S_IFREG | 0600;
  attributes.size = node == FUSE_ROOT_ID ? 0 : control_.drives().get(node)->size();
  // Few blocks make cp look for holes, and none would make tar take the whole file for one.
  attributes.blocks = kPageBytes / 512;
  attributes.blksize = kBlockBytes;
  return attributes;
}

}  // namespace vmfork::disks
