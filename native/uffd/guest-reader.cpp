#include "uffd/guest-reader.hpp"

namespace vmfork {

void GuestReader::read(std::span<const BlockRequest> requests, const MappedPages& mapped) {
  if (!shared_) return readPrivate(requests);
  const Shared& shared = *shared_;
  bool wasAllThere = true;
  for (const BlockRequest& request : requests) {
    forEachRun(request.block, request.pages, [&](PageRange run) {
      wasAllThere &= readOrRecall(shared, run, mapped(request.block), request.out);
    });
  }
  // A reaped page looks like a reclaimed one, though its bytes may have been its own.
  const uint64_t edges = remapEdges_;
  if (wasAllThere && edges == checkedEdges_) return;
  if (!isIntact()) throw process_->lostError();
  if (edges % 2 == 0) checkedEdges_ = edges;
}

// The reaper first marks the address space, and every later fault on private memory then fails.
bool GuestReader::isIntact() {
  if (!shared_) return true;
  const uint64_t offset = bytesIn(usedCanaries_++);
  char byte = 0;
  return offset < kCanaryBytes &&
         ::pread(shared_->memory.fd(), &byte, 1, static_cast<off_t>(shared_->canaries + offset)) == 1;
}

void GuestReader::readPrivate(std::span<const BlockRequest> requests) const {
  std::vector<iovec> local;
  std::vector<iovec> remote;
  for (const BlockRequest& request : requests) {
    forEachRun(request.block, request.pages, [&](PageRange run) {
      const AddressRange source = layout_.addressesOf(run);
      appendPiece(local, request.out.at(run.first), source.bytes);
      appendPiece(remote, reinterpret_cast<std::byte*>(source.start), source.bytes);
    });
  }
  if (!local.empty()) process_->readMemory(local, remote);
}

// Takes the pages that reclaim has unmapped from the file. Returns whether there were none.
bool GuestReader::readOrRecall(const Shared& shared, PageRange run, PageMask mapped, PageBuffer out) const {
  bool wasAllThere = true;
  while (run.count > 0) {
    const AddressRange source = layout_.addressesOf(run);
    const ssize_t bytes = retryInterrupted([&] {
      return ::pread(shared.memory.fd(), out.at(run.first), source.bytes, static_cast<off_t>(source.start));
    });
    if (bytes < 0 && errno != EIO) throw systemError("read", "a guest");
    auto done = static_cast<uint32_t>(std::max<ssize_t>(bytes, 0) / kPageBytes);
    if (done == 0) {
      if (bytes == 0 || (mapped & bitOf(run.first)) == 0) throw process_->lostError();
      shared.share->pages()->read({run.first, 1}, out);
      wasAllThere = false;
      done = 1;
    }
    run = {run.first + done, run.count - done};
  }
  return wasAllThere;
}

}  // namespace vmfork
