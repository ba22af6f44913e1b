#include "testing/simulator/snapshot.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cstring>

#include "pages/checksum.hpp"
#include "testing/probe/machine.hpp"
#include "testing/simulator/files.hpp"
#include "testing/simulator/refusal.hpp"

namespace vmfork::simulator {
namespace {

using probe::kPageBytes;

// A vmstate file is this line, then JSON, then the checksum of both.
constexpr std::string_view kMagic = "simulated vmstate\n";
constexpr size_t kMaxVmStateBytes = 10'000'000;
constexpr size_t kPagesPerWrite = 64;

std::string checksumOf(std::string_view text) {
  const uint32_t sum = checksum(std::as_bytes(std::span(text)));
  return {reinterpret_cast<const char*>(&sum), sizeof sum};
}

template <typename Work>
auto perform(const std::string& operation, const char* file, Work work) {
  return inContext("Cannot perform " + operation + " on the " + file + " backing file", work);
}

void writePages(const Descriptor& file, const GuestMemory& memory, const std::vector<unsigned char>& chosen) {
  std::vector<std::byte> buffer(kPagesPerWrite * kPageBytes);
  for (size_t page = 0; page < chosen.size();) {
    size_t count = 0;
    for (; count < kPagesPerWrite && page + count < chosen.size() && chosen[page + count] % 2 == 1; ++count) {
      std::memcpy(&buffer[count * kPageBytes], memory.readable((page + count) * kPageBytes), kPageBytes);
    }
    writeAt(file, page * kPageBytes, std::span(buffer).first(count * kPageBytes));
    page += std::max<size_t>(count, 1);
  }
}

}  // namespace

void writeVmState(const std::string& path, const VmState& state) {
  std::string text = std::string(kMagic) + R"({"version":)" + quoted(state.snapshotVersion) + R"(,"clock":)" +
                     std::to_string(state.clockNanoseconds) + R"(,"config":)" + toText(state.config) + '}';
  text += checksumOf(text);
  const Descriptor file =
      perform("open", "snapshot", [&] { return openFile(path, O_WRONLY | O_CREAT | O_TRUNC); });
  perform("write", "snapshot", [&] { writeAt(file, 0, std::as_bytes(std::span(text))); });
  perform("sync_all", "snapshot", [&] { sync(file); });
}

VmState readVmState(const std::string& path) {
  const Descriptor file = inContext("Failed to open snapshot file", [&] { return openFile(path, O_RDONLY); });
  const std::string text = readAt(file, 0, std::min<uint64_t>(sizeOf(file), kMaxVmStateBytes));
  if (!text.starts_with(kMagic) || text.size() < kMagic.size() + sizeof(uint32_t)) {
    throw Refusal("Failed to load snapshot state from file: it is not a simulated vmstate");
  }
  const auto covered = std::string_view(text).substr(0, text.size() - sizeof(uint32_t));
  if (!text.ends_with(checksumOf(covered))) {
    throw Refusal("Failed to load snapshot state from file: CRC validation failed");
  }
  const Value state = json::parse(covered.substr(kMagic.size())).value;
  return {at(state, "version").text, numberAt(state, "clock"), at(state, "config")};
}

void writeMemoryFile(const MemoryFileRequest& request, GuestMemory& memory, Faults& faults) {
  const Descriptor file =
      perform("open", "memory", [&] { return openFile(request.path, O_WRONLY | O_CREAT); });
  // A file of the right length keeps its bytes, so that a Diff merges into it.
  if (sizeOf(file) != memory.bytes()) perform("truncate", "memory", [&] { resize(file, 0); });
  perform("set_length", "memory", [&] { resize(file, memory.bytes()); });
  inContext("Cannot write memory file", [&] {
    if (faults.strikes("fail-memory-write")) throw Refusal(osError(ENOSPC));
    writePages(
        file, memory,
        request.isDiff ? memory.pagesOfDiff() : std::vector<unsigned char>(memory.bytes() / kPageBytes, 1));
  });
  if (request.forgetsDirtyPages) memory.forgetDirtyPages();
  perform("sync_all", "memory", [&] {
    if (faults.strikes("fail-memory-sync")) throw Refusal(osError(EIO));
    sync(file);
  });
}

}  // namespace vmfork::simulator
