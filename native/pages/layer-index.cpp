#include "pages/layer-index.hpp"

#include <string_view>

#include "os/error.hpp"
#include "pages/checksum.hpp"

namespace vmfork {
namespace {

// In the first format, slots are in the order of their pages. The second lists the first slot of each run.
constexpr uint32_t kOrderedFormat = 1;
constexpr uint32_t kListedFormat = 2;
constexpr std::string_view kMagic = "vmforkPGS";
constexpr uint32_t kZerosFlag = 0x8000'0000;

struct StoredRun {
  uint32_t firstPage;
  uint32_t countAndFlag;
};

struct [[gnu::packed]] Footer {
  LayerIndex::Id id;
  uint32_t imagePages;
  uint32_t runCount;
  uint32_t slotCount;
  uint32_t checksum;  // of everything between the pages and this field
  uint32_t version;
  std::array<char, kMagic.size()> magic;
};
static_assert(sizeof(Footer) % 2 == 1, "an odd size is what tells a layer from a memory file");
static_assert(std::endian::native == std::endian::little);

constexpr size_t kUncheckedBytes = sizeof(Footer) - offsetof(Footer, checksum);

[[noreturn]] void refuse(const File& file, const std::string& why) {
  throw Error("LAYER_DAMAGED", file.name() + " is damaged: " + why + ". Restore it from a copy.");
}

Footer readFooter(const File& file, uint64_t fileBytes) {
  Footer footer{};
  const bool whole = fileBytes >= sizeof footer &&
                     file.readAt(fileBytes - sizeof footer, std::as_writable_bytes(std::span(&footer, 1)));
  if (!whole || std::string_view(footer.magic.data(), footer.magic.size()) != kMagic) {
    throw Error("INVALID_FILE", file.name() + " (" + std::to_string(fileBytes) +
                                    " bytes) is neither a Firecracker memory file nor a whole vmfork layer. "
                                    "Check that it is the right file and was copied completely.");
  }
  if (footer.version != kOrderedFormat && footer.version != kListedFormat) {
    throw Error("UNSUPPORTED_VERSION", file.name() + " is a layer of format " +
                                           std::to_string(footer.version) + ". Upgrade vmfork to read it.");
  }
  return footer;
}

std::vector<LayerRun> decodeRuns(const File& file, const Footer& footer, const std::byte* encoded) {
  std::vector<LayerRun> runs;
  runs.reserve(footer.runCount);
  const bool isListed = footer.version == kListedFormat;
  const std::byte* listedSlots = encoded + footer.runCount * sizeof(StoredRun);
  uint64_t nextPage = 0;
  Slot nextSlot = 0;
  for (uint32_t i = 0; i < footer.runCount; ++i) {
    StoredRun stored{};
    std::memcpy(&stored, encoded + i * sizeof stored, sizeof stored);
    const uint32_t count = stored.countAndFlag & ~kZerosFlag;
    if (count == 0 || stored.firstPage < nextPage) refuse(file, "its runs are out of order");
    nextPage = uint64_t{stored.firstPage} + count;
    if (nextPage > footer.imagePages) refuse(file, "a run lies outside the image");
    const bool zeros = (stored.countAndFlag & kZerosFlag) != 0;
    if (isListed) std::memcpy(&nextSlot, listedSlots + i * sizeof(Slot), sizeof(Slot));
    runs.push_back({{stored.firstPage, count}, zeros ? kZeroSlot : nextSlot});
    if (zeros) continue;
    if (uint64_t{nextSlot} + count > footer.slotCount) refuse(file, "its runs do not match its pages");
    nextSlot += count;
  }
  if (!isListed && nextSlot != footer.slotCount) refuse(file, "its runs do not match its pages");
  return runs;
}

bool hasOrderedSlots(const LayerIndex& index) {
  size_t nextSlot = 0;
  for (const LayerRun& run : index.runs) {
    if (run.isZeros()) continue;
    if (run.firstSlot != nextSlot) return false;
    nextSlot += run.pages.count;
  }
  return nextSlot == index.checksums.size();
}

// A directory that we may not write to cannot be probed, which leaves the file's own evidence.
bool mayTrustExtents(const File& file, uint64_t dataBytes) {
  try {
    return hasExactExtents(directoryOf(file.name()));
  } catch (const Error&) {
    const struct stat status = file.status();
    return static_cast<size_t>(status.st_blksize) <= kPageBytes &&
           dataBytes <= static_cast<uint64_t>(status.st_blocks) * 512;
  }
}

}  // namespace

void extendRuns(std::vector<LayerRun>& runs, PageNumber page, Slot slot) {
  if (!runs.empty() && runs.back().pages.end() == page && runs.back().slotOf(page) == slot) {
    ++runs.back().pages.count;
  } else {
    runs.push_back({{page, 1}, slot});
  }
}

std::vector<std::byte> encodeIndex(const LayerIndex& index) {
  std::vector<std::byte> bytes;
  const auto append = [&](std::span<const std::byte> more) {
    bytes.insert(bytes.end(), more.begin(), more.end());
  };
  for (const LayerRun& run : index.runs) {
    const StoredRun stored{run.pages.first, run.pages.count | (run.isZeros() ? kZerosFlag : 0)};
    append(std::as_bytes(std::span(&stored, 1)));
  }
  const bool isListed = !hasOrderedSlots(index);
  if (isListed) {
    for (const LayerRun& run : index.runs) append(std::as_bytes(std::span(&run.firstSlot, 1)));
  }
  append(std::as_bytes(std::span(index.checksums)));

  Footer footer{.id = index.id,
                .imagePages = index.imagePages,
                .runCount = static_cast<uint32_t>(index.runs.size()),
                .slotCount = static_cast<uint32_t>(index.checksums.size()),
                .checksum = 0,
                .version = isListed ? kListedFormat : kOrderedFormat,
                .magic = {}};
  kMagic.copy(footer.magic.data(), kMagic.size());
  const auto footerBytes = std::as_bytes(std::span(&footer, 1));
  append(footerBytes.first(sizeof footer - kUncheckedBytes));
  footer.checksum = checksum(bytes);
  append(footerBytes.last(kUncheckedBytes));
  return bytes;
}

LayerIndex readIndex(const File& file, uint64_t fileBytes) {
  const Footer footer = readFooter(file, fileBytes);
  const uint64_t bytesPerRun = sizeof(StoredRun) + (footer.version == kListedFormat ? sizeof(Slot) : 0);
  const uint64_t runBytes = footer.runCount * bytesPerRun;
  const uint64_t checksumBytes = uint64_t{footer.slotCount} * sizeof(uint32_t);
  const uint64_t indexBytes = runBytes + checksumBytes + sizeof footer;
  if (footer.imagePages == 0 || bytesIn(footer.imagePages) > kMaxImageBytes ||
      footer.runCount > footer.imagePages || footer.slotCount > footer.imagePages ||
      bytesIn(footer.slotCount) + indexBytes != fileBytes) {
    refuse(file, "its length does not match its index");
  }

  std::vector<std::byte> encoded(indexBytes - kUncheckedBytes);
  if (!file.readAt(bytesIn(footer.slotCount), encoded) || checksum(encoded) != footer.checksum) {
    refuse(file, "its index fails its checksum");
  }
  LayerIndex index{footer.id, footer.imagePages, decodeRuns(file, footer, encoded.data()), {}};
  index.checksums.resize(footer.slotCount);
  std::copy_n(encoded.data() + runBytes, checksumBytes, reinterpret_cast<std::byte*>(index.checksums.data()));
  return index;
}

LayerIndex scanExtents(const File& file, bool isDiff) {
  const auto fileBytes = static_cast<uint64_t>(file.status().st_size);
  if (fileBytes == 0 || fileBytes > kMaxImageBytes) {
    throw Error("INVALID_FILE", file.name() + " has " + std::to_string(fileBytes) +
                                    " bytes, but a memory file has from 4 KiB to 4 TiB. Check the path.");
  }
  LayerIndex index{.imagePages = static_cast<uint32_t>(fileBytes / kPageBytes), .runs = {}, .checksums = {}};
  uint64_t dataBytes = 0;
  PageNumber covered = 0;
  file.forEachExtent([&](uint64_t start, uint64_t end) {
    // On a file system with small blocks, two extents can share a page.
    const PageNumber first = std::max<uint64_t>(covered, start / kPageBytes);
    covered = std::min<uint64_t>(index.imagePages, (end + kPageBytes - 1) / kPageBytes);
    if (covered > first) index.runs.push_back({{first, covered - first}, first});
    dataBytes += end - start;
  });
  if (isDiff && !mayTrustExtents(file, dataBytes)) {
    throw Error("INVALID_FILE", file.name() +
                                    " is a Diff on a file system that does not keep holes page by page, so "
                                    "its changes cannot be told from zeros. Write Diffs to ext4, XFS, or "
                                    "tmpfs without huge pages.");
  }
  return index;
}

bool hasExactExtents(const std::string& directory) {
  const File probe = File::createUnnamed(directory);
  probe.resize(bytesIn(1024));
  // Written zeros must count as data too, which they do not where the file system compresses.
  std::vector<std::byte> page(kPageBytes);
  probe.writeAt(bytesIn(1), page);
  page[0] = std::byte{1};
  probe.writeAt(bytesIn(3), page);
  probe.sync();

  std::vector<uint64_t> edges;
  probe.forEachExtent([&](uint64_t start, uint64_t end) { edges.insert(edges.end(), {start, end}); });
  return edges == std::vector<uint64_t>{bytesIn(1), bytesIn(2), bytesIn(3), bytesIn(4)};
}

}  // namespace vmfork
