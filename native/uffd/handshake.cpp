#include "uffd/handshake.hpp"

#include <sys/socket.h>

#include <array>

#include "json/json.hpp"
#include "os/error.hpp"
#include "os/unix-listener.hpp"

namespace vmfork {
namespace {

constexpr size_t kMaxTextBytes = 65536;
constexpr uint64_t kMaxAddress = uint64_t{1} << 57;

[[noreturn]] void refuse(const std::string& what, const char* syscall = "", int errorNumber = 0) {
  throw Error("HANDSHAKE_FAILED",
              "The userfaultfd handshake " + what + ". Only Firecracker should connect to this socket.",
              syscall, errorNumber);
}

std::optional<uint64_t> numberIn(const json::Value& object, std::string_view key) {
  const json::Value* value = object.find(key);
  return value == nullptr ? std::nullopt : value->asUnsigned();
}

Layout::Region parseRegion(const json::Value& object) {
  const auto start = numberIn(object, "base_host_virt_addr");
  const auto size = numberIn(object, "size");
  const auto offset = numberIn(object, "offset");
  if (!start || !size || !offset) refuse("has a region without its address, size or offset");
  // Both keys hold bytes, whatever the older one's name says.
  const auto pageSize = numberIn(object, object.find("page_size") != nullptr ? "page_size" : "page_size_kib");
  if (pageSize.value_or(kPageBytes) != kPageBytes) {
    throw Error("UNSUPPORTED",
                "The guest uses huge pages, and vmfork serves 4 KiB ones. Boot it without them.");
  }
  if (*start % kPageBytes != 0 || *size % kPageBytes != 0 || *offset % kBlockBytes != 0 || *size == 0 ||
      *size > kMaxImageBytes || *offset > kMaxImageBytes || *start > kMaxAddress) {
    refuse("has a region that is empty, misaligned or too large");
  }
  return {*start, {static_cast<PageNumber>(*offset / kPageBytes), static_cast<uint32_t>(*size / kPageBytes)}};
}

}  // namespace

std::optional<Layout> parseLayout(std::string_view text, uint32_t imagePages) {
  const json::Parsed parsed = json::parse(text);
  if (parsed.status == json::Status::Incomplete) return std::nullopt;
  if (parsed.status == json::Status::Malformed || parsed.value.kind != json::Value::Kind::Array) {
    refuse("is not a JSON array");
  }
  std::vector<Layout::Region> regions;
  regions.reserve(parsed.value.items.size());
  for (const json::Value& item : parsed.value.items) regions.push_back(parseRegion(item));
  std::sort(regions.begin(), regions.end(),
            [](const auto& a, const auto& b) { return a.pages.first < b.pages.first; });

  uint64_t pages = 0;
  for (const Layout::Region& region : regions) {
    if (region.pages.first != pages) refuse("has regions that overlap or leave a gap");
    pages += region.pages.count;
  }
  if (pages != imagePages) {
    throw Error("INVALID_FILE", "The vmstate describes " + std::to_string(bytesIn(pages)) +
                                    " bytes of memory, but the image has " +
                                    std::to_string(bytesIn(imagePages)) +
                                    ". Use the vmstate and memory files of one snapshot.");
  }
  return Layout(std::move(regions));
}

Handshake::Handshake(Descriptor connection, uint32_t imagePages)
    : connection_(std::move(connection)), imagePages_(imagePages), peer_(peerOf(fd())) {}

std::optional<Layout> Handshake::receive() {
  while (receiveSome()) {
    if (!userfault_) refuse("came without a descriptor");
    if (text_.size() > kMaxTextBytes) refuse("is too long");
    if (auto layout = parseLayout(text_, imagePages_)) return layout;
  }
  return std::nullopt;
}

bool Handshake::receiveSome() {
  std::array<char, 4096> data{};
  iovec piece{data.data(), data.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{nullptr, 0, &piece, 1, control.data(), control.size(), 0};
  const ssize_t count = retryInterrupted([&] { return ::recvmsg(fd(), &message, MSG_CMSG_CLOEXEC); });
  if (count < 0 && errno == EAGAIN) return false;
  if (count <= 0) refuse("was cut off: the connection closed early", "recvmsg", ECONNRESET);

  std::vector<Descriptor> received;
  if (const cmsghdr* header = CMSG_FIRSTHDR(&message); header != nullptr && header->cmsg_type == SCM_RIGHTS) {
    for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= header->cmsg_len; at += sizeof(int)) {
      int descriptor = -1;
      std::memcpy(&descriptor, CMSG_DATA(header) + at, sizeof descriptor);
      received.emplace_back(descriptor);
    }
  }
  // The kernel drops a descriptor for which our table has no room.
  if (received.empty() && (message.msg_flags & MSG_CTRUNC) != 0) throw systemError("recvmsg", "", EMFILE);
  if (!received.empty() && !userfault_) userfault_.emplace(std::move(received.front()));
  text_.append(data.data(), count);
  return true;
}

}  // namespace vmfork
