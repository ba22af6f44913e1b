#pragma once

#include <atomic>
#include <mutex>

#include "os/file.hpp"
#include "os/mapping.hpp"
#include "pages/geometry.hpp"

namespace vmfork {

// Blocks of one image in a sparse file in memory, which guests map privately. It never gets a byte of another
// image, since a Firecracker can read all of it. A block is in it for as long as it has a user.
class SharedPages {
 public:
  explicit SharedPages(uint32_t imagePages);

  int readOnlyFd() const { return readOnly_.fd(); }
  uint64_t id() const { return file_.status().st_ino; }
  uint32_t heldBlocks() const { return heldBlocks_; }

  bool holds(BlockNumber block) const;
  // Adds a user to a block, if it is held.
  bool tryUse(BlockNumber block);
  // Adds a user to a block that has these bytes in the image.
  void stock(PageRange block, PageBuffer bytes);
  // Takes a user from each block of the range.
  void release(PageRange blocks);
  // The caller must be a user.
  void read(PageRange range, PageBuffer out) const;

  // Such blocks are never stocked: a guest that touches one is about to write to it.
  bool isZeros(BlockNumber block) const { return usersOf(block) == kZeros; }
  void markZeros(BlockNumber block) { usersOf(block) = kZeros; }

 private:
  static constexpr uint32_t kZeros = UINT32_MAX;

  std::atomic_ref<uint32_t> usersOf(BlockNumber block) const {
    return std::atomic_ref(reinterpret_cast<uint32_t*>(users_.data())[block]);
  }

  const File file_;
  const File readOnly_;
  const Mapping users_;
  std::atomic<uint32_t> heldBlocks_ = 0;
  // Held while a block gains its first user or loses its last.
  std::mutex mutex_;
};

using SharedPagesPtr = std::shared_ptr<SharedPages>;

}  // namespace vmfork
