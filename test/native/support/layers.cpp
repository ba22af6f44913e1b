#include "layers.hpp"

#include <filesystem>

#include "pages/checksum.hpp"

namespace vmfork::test {

Scratch::Scratch() : directory_(std::filesystem::temp_directory_path() / "vmfork-native-XXXXXX") {
  if (::mkdtemp(directory_.data()) == nullptr) throw systemError("mkdtemp", directory_);
}

Scratch::~Scratch() {
  std::error_code ignored;
  std::filesystem::remove_all(directory_, ignored);
}

std::string Scratch::newFile(const Bytes& contents) {
  std::string path = newPath();
  File::create(path).writeAt(0, contents);
  return path;
}

Bytes readFile(const std::string& path) {
  const File file = File::openForReading(path);
  Bytes bytes = filled(file.status().st_size, 0xEE);
  EXPECT_TRUE(file.readAt(0, bytes));
  return bytes;
}

LayerPtr writeLayer(File file, const Bytes& memory, const std::vector<PageRange>& ranges) {
  const auto pages = static_cast<uint32_t>(memory.size() / kPageBytes);
  LayerWriter writer(std::move(file), pages, pages);
  for (PageNumber page = 0; page < pages; ++page) {
    const auto hasPage = [page](PageRange range) { return range.contains(page); };
    if (std::none_of(ranges.begin(), ranges.end(), hasPage)) continue;
    const std::byte* bytes = &memory[bytesIn(page)];
    if (isZeroPage(bytes)) {
      writer.addZeros(page);
    } else {
      writer.addPage(page, bytes, checksum({bytes, kPageBytes}));
    }
  }
  return writer.finish();
}

ImagePtr imageOf(const Bytes& memory, File file) {
  const auto pages = static_cast<uint32_t>(memory.size() / kPageBytes);
  const LayerPtr layer = writeLayer(std::move(file), memory, {{0, pages}});
  return std::make_shared<Image>(PageMap(pages).with({&layer, 1}));
}

// The buffers start out as neither zeros nor data, so that a page that is left out shows.
Bytes contentsOf(const PageMap& map, PageRange range) {
  Bytes bytes = filled(bytesIn(range.count), 0xEE);
  map.read(range, {bytes.data(), range.first});
  return bytes;
}

Bytes contentsOf(const PageMap& map) {
  return contentsOf(map, {0, map.pages()});
}

Bytes contentsOf(const Image& image) {
  Bytes bytes = filled(bytesIn(image.pages()), 0xEE);
  image.read({0, image.pages()}, {bytes.data(), 0});
  return bytes;
}

std::string await(Outcome& outcome) {
  if (!outcome.waitFor(kPatience)) return "still undecided";
  std::string code;
  outcome.listen([&](const Outcome::Failure& failure) { code = failure ? failure->code() : "none"; });
  return code;
}

bool eventually(const std::function<bool()>& condition) {
  for (const auto deadline = Clock::now() + kPatience; !condition();) {
    if (Clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

}  // namespace vmfork::test
