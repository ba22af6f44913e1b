#pragma once

#include <vector>

#include "pages/geometry.hpp"

namespace vmfork {

// One bit for each block of an image.
class BlockSet {
 public:
  static constexpr BlockNumber kNone = UINT32_MAX;

  explicit BlockSet(uint32_t blocks) : words_((blocks + 63) / 64) {}

  bool has(BlockNumber block) const { return (words_[block / 64] >> block % 64 & 1) != 0; }
  void add(BlockNumber block) { words_[block / 64] |= uint64_t{1} << block % 64; }
  void remove(BlockNumber block) { words_[block / 64] &= ~(uint64_t{1} << block % 64); }
  void clear() { std::fill(words_.begin(), words_.end(), 0); }

  void addAll(const BlockSet& other) {
    for (size_t i = 0; i < words_.size(); ++i) words_[i] |= other.words_[i];
  }

  size_t count() const {
    size_t total = 0;
    for (const uint64_t word : words_) total += word == 0 ? 0 : std::popcount(word);
    return total;
  }

  // The first member at or after `from`, or kNone.
  BlockNumber next(BlockNumber from) const {
    uint64_t wanted = ~uint64_t{0} << from % 64;
    for (size_t i = from / 64; i < words_.size(); ++i, wanted = ~uint64_t{0}) {
      if ((words_[i] & wanted) != 0) return i * 64 + std::countr_zero(words_[i] & wanted);
    }
    return kNone;
  }

 private:
  std::vector<uint64_t> words_;
};

}  // namespace vmfork
