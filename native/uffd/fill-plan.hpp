#pragma once

#include "uffd/guest-pages.hpp"

namespace vmfork {

struct Fill {
  enum class Source : uint8_t {
    Private,  // copies
    Either,   // shared pages where the file can have them, and else copies
    Shared,   // shared pages, and nothing where it cannot
  };

  PageRange pages;
  bool forWriting = false;
  Source source = Source::Private;
};

// The pages to fill for a fault on an absent one, within its region. A `fixedPages` of zero adapts: scattered
// touches get their page, close ones get the block, and a sweep gets more the longer it lasts.
PageRange planFill(const GuestPages& pages, PageNumber page, PageRange region, uint32_t fixedPages);

// The pages to unprotect for a write fault: its block, and the next few during a sweep.
PageRange planUnprotect(const GuestPages& pages, PageNumber page, PageRange region);

// The rest is for shared memory, where each fault costs a private page: KVM always asks to write.

// The 2 MiB around a page, which are stocked together once guests use them densely.
PageRange stretchOf(PageNumber page, PageRange region);
// Where to map all that the file holds already: the stretch, or up to 32 MiB where the guest uses much.
PageRange planAround(const GuestPages& pages, PageNumber page, PageRange region);

// The second half of a block. It stays protected at the front of a sweep, where a fault on it proves a write.
constexpr PageMask kTripwire = 0xFF00;
// The absent pages to copy in after the tripwire at this page has gone off. There may be none.
PageRange planWrites(const GuestPages& pages, PageNumber page, PageRange region);

}  // namespace vmfork
