#pragma once

#include "pages/page-map.hpp"
#include "pages/page-source.hpp"

// Disks as plain files, which may end inside a page.
namespace vmfork {

// Reads as zeros what lies past the end.
void readPages(const File& file, PageRange range, PageBuffer out);

// Offers a capture all that it takes to turn `below` into the file.
std::shared_ptr<PageSource> sourceOf(std::shared_ptr<const File> file, PageMapPtr below);

// Of the pages that are not zeros and their places, so that it does not depend on where the file has holes.
uint32_t checksumFile(const File& file, const Cancelled& cancelled);

}  // namespace vmfork
