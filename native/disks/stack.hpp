#pragma once

#include "disks/top.hpp"

namespace vmfork::disks {

class Stack;
using StackPtr = std::shared_ptr<Stack>;

// Reads each page from `top`, which may be null, or else from `below`.
void readThrough(const Top* top, const Stack& below, PageRange range, PageBuffer out);

// A disk at one instant. It starts as a sealed top over the stack below, and is later given a page map with
// the same bytes, so that a read costs the same at any depth. Any thread may use it.
class Stack {
 public:
  explicit Stack(PageMapPtr map) : state_{std::move(map), {}, {}} {}
  Stack(std::shared_ptr<const Top> top, StackPtr below) : state_{{}, std::move(top), std::move(below)} {}

  void read(PageRange range, PageBuffer out) const;
  // Whether the page takes no storage.
  bool isZeros(PageNumber page) const;
  bool isLeafEmpty(PageNumber page) const;

  // The sealed top as a layer. Every call gives the same one.
  LayerPtr finishTop();
  PageMapPtr map() const;
  void settle(PageMapPtr map);

 private:
  struct State {
    PageMapPtr map;
    std::shared_ptr<const Top> top;
    StackPtr below;
  };

  State state() const;

  mutable std::mutex mutex_;
  State state_;
  std::mutex finishing_;
  LayerPtr finished_;
};

}  // namespace vmfork::disks
