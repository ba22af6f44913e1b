#include "pages/ancestry.hpp"

namespace vmfork {
namespace {

constexpr size_t kMaxAncestors = 4;
// What an ancestor's pages count for at least, 16 MiB, since its guests may not have read anything yet.
constexpr int64_t kLeastWorthBlocks = 256;

}  // namespace

void Ancestry::descendFrom(const Ancestry& parent, const BlockSet& dirty, const BlockSet& written) {
  const std::lock_guard lock(parent.mutex_);
  for (const Ancestor& older : parent.ancestors_) {
    if (older.pages.expired()) continue;
    Ancestor& ancestor = ancestors_.emplace_back(older);
    ancestor.changed.addAll(dirty);
    ancestor.written.addAll(written);
  }
  if (!parent.own_.expired()) ancestors_.push_back({parent.own_, dirty, written});
  if (ancestors_.size() > kMaxAncestors) ancestors_.erase(ancestors_.begin());
}

// An ancestor's pages save one copy of what they hold, and cost each guest a copy of what has changed since.
Ancestry::Choice Ancestry::choose(uint32_t imagePages, uint32_t siblings,
                                  const std::function<SharedPagesPtr()>& make) {
  const std::lock_guard lock(mutex_);
  const auto guests = static_cast<int64_t>(std::max<uint64_t>(++guests_, siblings));
  Choice choice{own_.lock(), BlockSet(blocksFor(imagePages))};
  if (choice.pages) return choice;

  int64_t bestGain = 0;
  for (const Ancestor& ancestor : ancestors_) {
    SharedPagesPtr pages = ancestor.pages.lock();
    if (!pages) continue;
    const int64_t gain = std::max<int64_t>(pages->heldBlocks(), kLeastWorthBlocks) -
                         guests * static_cast<int64_t>(ancestor.written.count());
    if (gain < bestGain) continue;
    bestGain = gain;
    choice = {std::move(pages), ancestor.changed};
  }
  if (!choice.pages) own_ = choice.pages = make();
  return choice;
}

bool Ancestry::isInUse() const {
  const std::lock_guard lock(mutex_);
  return !own_.expired() ||
         std::ranges::any_of(ancestors_, [](const Ancestor& each) { return !each.pages.expired(); });
}

}  // namespace vmfork
