#pragma once

#include "uffd/guest-pages.hpp"

namespace vmfork {

struct Fill {
  PageRange pages;
  bool forWriting = false;
};

// The pages to fill for a fault on an absent one, within its region. A `fixedPages` of zero adapts: scattered
// touches get their page, close ones get the block, and a sweep gets more the longer it lasts.
PageRange planFill(const GuestPages& pages, PageNumber page, PageRange region, uint32_t fixedPages);

// The pages to unprotect for a write fault: its block, and the next few during a sweep.
PageRange planUnprotect(const GuestPages& pages, PageNumber page, PageRange region);

}  // namespace vmfork
