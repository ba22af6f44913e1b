#pragma once

#include "bytes.hpp"
#include "pages/image.hpp"

namespace vmfork::test {

// Only a hang takes this long, even under a sanitizer on a loaded machine.
constexpr auto kPatience = std::chrono::seconds(60);

// A directory that is removed with this object.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  const std::string& directory() const { return directory_; }
  std::string newPath() { return directory_ + "/" + std::to_string(++paths_); }
  std::string newFile(const Bytes& contents);

 private:
  std::string directory_;
  int paths_ = 0;
};

Bytes readFile(const std::string& path);

// A layer with the given ranges of `memory`, which may overlap.
LayerPtr writeLayer(File file, const Bytes& memory, const std::vector<PageRange>& ranges);
// An image of one layer, which is in RAM unless a file is given.
ImagePtr imageOf(const Bytes& memory, File file = File::createInMemory("layer"));

Bytes contentsOf(const PageMap& map, PageRange range);
Bytes contentsOf(const PageMap& map);
Bytes contentsOf(const Image& image);

// Waits, and gives the failure's code, or "none".
std::string await(Outcome& outcome);
bool eventually(const std::function<bool()>& condition);

// Keeps what is reported, as the work during which it happened.
class Reports {
 public:
  std::vector<std::string> all() const {
    const std::lock_guard lock(mutex_);
    return all_;
  }

  const Reporter reporter = [this](const char* during, const Error&) {
    const std::lock_guard lock(mutex_);
    all_.emplace_back(during);
  };

 private:
  mutable std::mutex mutex_;
  std::vector<std::string> all_;
};

}  // namespace vmfork::test
