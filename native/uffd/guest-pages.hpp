#pragma once

#include "os/mapping.hpp"
#include "uffd/capture-chain.hpp"
#include "uffd/counters.hpp"

namespace vmfork {

// What the kernel holds of a guest's memory, block by block. Each change of state goes with its ioctl,
// under the guest's lock. Every present page of a block that is not `writable` is write-protected.
class GuestPages {
 public:
  // A count of protect-ahead periods, which wraps.
  using Tick = uint16_t;
  static constexpr auto kTickPeriod = std::chrono::milliseconds(25);
  static Tick currentTick();

  GuestPages(const Userfault& userfault, const Layout& layout, const CaptureChain& captures,
             uint32_t imagePages, bool tracksWrites, GuestCounters& counters);

  bool isPresent(PageNumber page) const { return (blocks_[blockOf(page)].present & bitOf(page)) != 0; }
  bool wasDiscarded(PageNumber page) const { return (blocks_[blockOf(page)].discarded & bitOf(page)) != 0; }
  PageMask presentIn(BlockNumber block) const { return blocks_[block].present; }
  PageMask discardedIn(BlockNumber block) const { return blocks_[block].discarded; }
  // Those that were filled from the shared file. The guest may have written to them since.
  PageMask mappedIn(BlockNumber block) const { return blocks_[block].mapped; }
  // The range lies within one block.
  PageMask absentOf(PageRange range) const {
    return range.maskIn(range.firstBlock()) & ~presentIn(range.firstBlock());
  }
  bool isWritable(BlockNumber block) const { return writable_.has(block); }

  // Copies pages of one block in, zeros in place of discarded ones. Returns whether all are there now.
  // Those in `tripwire` go in protected in any case.
  bool install(BlockNumber block, PageMask pages, PageBuffer bytes, bool forWriting, PageMask tripwire);
  // Maps absent pages from the shared file. Their blocks are all writable, or all not.
  bool map(PageRange run);
  // Maps those pages of a block again that reclaim has unmapped.
  void remap(BlockNumber block);
  // Sets the block's old bytes aside and marks it dirty, unless there is no room. It unprotects nothing.
  bool makeWritable(BlockNumber block);
  // It stops at a block whose old bytes find no room, which is a failure only for the first.
  enum class Unprotected { Done, Interrupted, NoRoom };
  Unprotected unprotect(PageRange range, bool wakes = true);
  // Returns whether this is the first time since the block was last writable.
  bool markDelayed(BlockNumber block) { return !std::exchange(blocks_[block].isDelayed, true); }
  void discard(PageRange range);
  // A fault shows that the page is absent, whatever was recorded: a discard can land after a later fill.
  void doubt(PageNumber page);

  // Between these two, the guest says which blocks it does not use. Those that nothing has written to since
  // the first are zeros in later captures, until something does.
  void startListing() { writtenSinceListing_ = writable_; }
  void markFree(PageRange range);

  // Protects one slice of the blocks at or after `from`: all writable ones, or those that are due.
  // Returns where to go on, or kNone.
  BlockNumber protectSlice(BlockNumber from, std::optional<Tick> dueBy);
  std::optional<Tick> nextDue() const;
  // Whether a block has become due to be protected since the last call.
  bool takeCooling() { return std::exchange(cooling_, false); }

  // Protects everything. Returns false while a discard is in the way.
  bool protectAll();
  BlockSet& dirty() { return dirty_; }
  std::vector<FrozenMemory::Contents> dirtyContents() const;
  // The dirty blocks that hold more than discarded pages.
  BlockSet written() const;
  void startNextCapture();

 private:
  struct Block {
    PageMask present;
    PageMask mapped;
    PageMask discarded;  // these read as zeros, not as the image
    Tick due;            // when to protect it again
    uint8_t rewrites;    // how often that was in vain since the last capture
    bool isFree;         // its present pages do not matter
    bool isDelayed;      // a write to it has found no room
  };

  void markDirty(BlockNumber block);
  bool copyRun(PageRange run, PageBuffer bytes, bool isTripwire);
  bool wasAlwaysZeros(BlockNumber block) const;
  bool confirmRefills();
  bool isDue(BlockNumber block, std::optional<Tick> dueBy) const;

  const Userfault& userfault_;
  const Layout& layout_;
  const CaptureChain& captures_;
  const uint32_t blockCount_;
  const bool tracksWrites_;
  GuestCounters& counters_;
  // Mapped, so that the table of a large guest costs nothing until it is touched.
  const Mapping table_;
  Block* const blocks_;
  BlockSet dirty_;
  BlockSet writable_;
  BlockSet writtenSinceListing_;
  bool cooling_ = false;
  bool everDiscarded_ = false;
};

}  // namespace vmfork
