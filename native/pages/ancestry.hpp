#pragma once

#include <functional>
#include <memory>

#include "pages/block-set.hpp"
#include "pages/shared-pages.hpp"

namespace vmfork {

// The shared pages that the guests of one image may map: its own, or those of an instant that it came from.
// It keeps none of them alive.
class Ancestry {
 public:
  struct Choice {
    SharedPagesPtr pages;
    BlockSet changed;  // where the image may differ from theirs
  };

  // For a capture, before anybody else has it. Of its dirty blocks, those that are not `written` hold zeros.
  void descendFrom(const Ancestry& parent, const BlockSet& dirty, const BlockSet& written);
  // For one more guest, which starts with `siblings` in all. `make` gives the image pages of its own.
  Choice choose(uint32_t imagePages, uint32_t siblings, const std::function<SharedPagesPtr()>& make);
  // Whether a guest that runs now maps any of them.
  bool isInUse() const;

 private:
  struct Ancestor {
    std::weak_ptr<SharedPages> pages;
    BlockSet changed;
    BlockSet written;
  };

  mutable std::mutex mutex_;
  std::vector<Ancestor> ancestors_;  // oldest first
  std::weak_ptr<SharedPages> own_;
  uint64_t guests_ = 0;
};

}  // namespace vmfork
