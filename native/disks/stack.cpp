#include "disks/stack.hpp"

namespace vmfork::disks {

void readThrough(const Top* top, const Stack& below, PageRange range, PageBuffer out) {
  if (top == nullptr) return below.read(range, out);
  for (PageNumber page = range.first; page < range.end();) {
    const bool isInTop = top->has(page);
    PageRange run{page, 1};
    while (run.end() < range.end() && top->has(run.end()) == isInTop) ++run.count;
    isInTop ? top->read(run, out) : below.read(run, out);
    page = run.end();
  }
}

void Stack::read(PageRange range, PageBuffer out) const {
  const auto [map, top, below] = state();
  map ? map->read(range, out) : readThrough(top.get(), *below, range, out);
}

bool Stack::isZeros(PageNumber page) const {
  const auto [map, top, below] = state();
  if (map) return map->locate(page).isZeros();
  return top->has(page) ? top->isZeros(page) : below->isZeros(page);
}

bool Stack::isLeafEmpty(PageNumber page) const {
  const auto [map, top, below] = state();
  return map ? map->isLeafEmpty(page) : top->isLeafEmpty(page) && below->isLeafEmpty(page);
}

LayerPtr Stack::finishTop() {
  const std::lock_guard lock(finishing_);
  const auto top = state().top;
  if (!top) throw Error("INVALID_STATE", "This disk has no sealed top.");
  if (!finished_) finished_ = top->finish();
  return finished_;
}

PageMapPtr Stack::map() const {
  PageMapPtr map = state().map;
  if (!map) throw Error("INVALID_STATE", "This disk has not settled.");
  return map;
}

void Stack::settle(PageMapPtr map) {
  // What it replaces is freed after the locks, since closing a large file takes a while.
  State other{std::move(map), {}, {}};
  LayerPtr finished;
  const std::lock_guard finishing(finishing_);
  const std::lock_guard lock(mutex_);
  std::swap(state_, other);
  finished_.swap(finished);
}

Stack::State Stack::state() const {
  const std::lock_guard lock(mutex_);
  return state_;
}

}  // namespace vmfork::disks
