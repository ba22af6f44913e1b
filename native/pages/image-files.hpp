#pragma once

#include "pages/image.hpp"

// Images to and from plain files, and the other operations that visit a whole image.
namespace vmfork {

// Oldest first. With `ownOnly`, Firecracker's files are refused.
ImagePtr openImage(LayerCache& cache, const std::vector<std::string>& paths, bool ownOnly);

// Offers the pages of a settled image to a capture: all of them, or only those that are in its layers.
std::shared_ptr<PageSource> sourceOf(PageMapPtr map, bool everyPage);

// Writes the pages of `range` that are not zeros, each at its own offset.
void writeFlat(const PageMap& map, PageRange range, const File& file, const Cancelled& cancelled);

// Reads the pages of `range`, and throws if any is damaged.
void checkPages(const PageMap& map, PageRange range, const Cancelled& cancelled);

// The pages in which two images of one size differ.
std::vector<PageRange> differences(const PageMap& a, const PageMap& b, const Cancelled& cancelled);

}  // namespace vmfork
