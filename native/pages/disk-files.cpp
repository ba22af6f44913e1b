#include "pages/disk-files.hpp"

#include "pages/checksum.hpp"

namespace vmfork {
namespace {

BlockSet blocksWithData(const File& file, uint32_t pages) {
  BlockSet blocks(blocksFor(pages));
  file.forEachExtent([&](uint64_t start, uint64_t end) {
    end = std::min<uint64_t>(end, bytesIn(pages));
    for (uint64_t block = start / kBlockBytes; block * kBlockBytes < end; ++block) blocks.add(block);
  });
  return blocks;
}

class FileSource : public PageSource {
 public:
  FileSource(std::shared_ptr<const File> file, PageMapPtr below)
      : file_(std::move(file)), below_(std::move(below)), blocks_(blocksWithData(*file_, below_->pages())) {}

  PageMask pagesIn(BlockNumber block) const override {
    if (!blocks_.has(block) && below_->isLeafEmpty(firstPageOf(block))) return 0;
    return PageRange{0, below_->pages()}.maskIn(block);
  }

  bool read(BlockNumber block, PageMask pages, PageBuffer out) override {
    forEachRun(block, pages, [&](PageRange run) { readPages(*file_, run, out); });
    return true;
  }

 private:
  const std::shared_ptr<const File> file_;
  const PageMapPtr below_;
  const BlockSet blocks_;
};

}  // namespace

void readPages(const File& file, PageRange range, PageBuffer out) {
  const std::span bytes(out.at(range.first), bytesIn(range.count));
  if (file.readAt(bytesIn(range.first), bytes)) return;
  out.zero(range);
  std::ignore = file.readAt(bytesIn(range.first), bytes);
}

std::shared_ptr<PageSource> sourceOf(std::shared_ptr<const File> file, PageMapPtr below) {
  return std::make_shared<FileSource>(std::move(file), std::move(below));
}

uint32_t checksumFile(const File& file, const Cancelled& cancelled) {
  const BlockSet blocks = blocksWithData(file, pagesFor(file.status().st_size));
  std::vector<std::byte> bytes(kBlockBytes);
  std::array<uint32_t, kBlockPages> checksums{};
  uint32_t total = 0;
  for (BlockNumber block = blocks.next(0); block != BlockSet::kNone; block = blocks.next(block + 1)) {
    if (cancelled) throw aborted();
    const PageBuffer buffer{bytes.data(), firstPageOf(block)};
    readPages(file, PageRange::ofBlocks(block), buffer);
    checksumPages(bytes.data(), checksums);
    for (PageNumber page = buffer.first; page < buffer.first + kBlockPages; ++page) {
      if (isZeroPage(buffer.at(page))) continue;
      const std::array link{total, page, checksums[page - buffer.first]};
      total = checksum(std::as_bytes(std::span(link)));
    }
  }
  return total;
}

}  // namespace vmfork
