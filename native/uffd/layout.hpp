#pragma once

#include <optional>
#include <vector>

#include "pages/geometry.hpp"
#include "uffd/userfault.hpp"

namespace vmfork {

// Where the pages of an image lie in a process. No block spans two regions.
class Layout {
 public:
  struct Region {
    Address start = 0;
    PageRange pages;

    AddressRange addressesOf(PageRange part) const {
      return {start + bytesIn(part.first - pages.first), bytesIn(part.count)};
    }
    AddressRange addresses() const { return addressesOf(pages); }

    // The pages of this region that lie between two addresses.
    PageRange pagesBetween(Address from, Address to) const {
      const Address end = start + bytesIn(pages.count);
      const auto first = static_cast<uint32_t>((std::clamp(from, start, end) - start) / kPageBytes);
      const auto last = static_cast<uint32_t>((std::clamp(to, start, end) - start) / kPageBytes);
      return {pages.first + first, std::max(first, last) - first};
    }
  };

  explicit Layout(std::vector<Region> regions) : regions_(std::move(regions)) {}

  const std::vector<Region>& regions() const { return regions_; }

  const Region& regionOf(PageNumber page) const {
    return *std::find_if(regions_.begin(), regions_.end() - 1,
                         [page](const Region& region) { return region.pages.contains(page); });
  }

  // The range must lie in one region.
  AddressRange addressesOf(PageRange range) const { return regionOf(range.first).addressesOf(range); }

  std::optional<PageNumber> pageAt(Address address) const {
    const Address start = address / kPageBytes * kPageBytes;
    for (const Region& region : regions_) {
      const PageRange page = region.pagesBetween(start, start + kPageBytes);
      if (page.count == 1) return page.first;
    }
    return std::nullopt;
  }

 private:
  std::vector<Region> regions_;
};

}  // namespace vmfork
