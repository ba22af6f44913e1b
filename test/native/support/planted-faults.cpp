// vmfork-planted-faults overflow|leak|undefined|race
// Misuses the core library. Without the right sanitizer, each fault passes unnoticed and the exit code is 0.
#include <atomic>
#include <string_view>
#include <thread>

#include "pages/checksum.hpp"
#include "pages/page-map.hpp"

namespace {

using namespace vmfork;

void overflow() {
  const std::vector<std::byte> bytes(8);
  checksum({bytes.data(), bytes.size() + 1});
}

void leak() {
  std::thread([] { new PageMapPtr(PageMap(1).with({})); }).join();
}

void undefined() {
  const std::vector<std::byte> pages(bytesIn(4));
  alignas(uint32_t) std::array<std::byte, 20> out{};
  checksumPages(pages.data(), {reinterpret_cast<uint32_t*>(&out[1]), 4});
}

void race() {
  const std::vector<std::byte> page(kPageBytes);
  uint32_t out = 0;
  // A relaxed flag orders nothing for the sanitizer, which can miss two writes at the very same time.
  std::atomic<bool> written = false;
  const std::jthread other([&] {
    checksumPages(page.data(), {&out, 1});
    written.store(true, std::memory_order_relaxed);
  });
  while (!written.load(std::memory_order_relaxed)) std::this_thread::yield();
  checksumPages(page.data(), {&out, 1});
}

}  // namespace

int main(int count, char** words) {
  const std::string_view fault = count == 2 ? words[1] : "";
  if (fault == "overflow") overflow();
  if (fault == "leak") leak();
  if (fault == "undefined") undefined();
  if (fault == "race") race();
}
