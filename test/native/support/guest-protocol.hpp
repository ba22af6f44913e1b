#pragma once

#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>

// What the tests and vmfork-test-guest share.
namespace vmfork::test {

// Each vCPU is a thread that takes orders from its own socket.
constexpr int kVcpus = 4;
constexpr int kFirstVcpuFd = 3;

// A write's bytes follow the order. The reply is a read's bytes, and then one more byte.
struct Order {
  enum class Kind : uint64_t { Read, Write, Discard };

  Kind kind;
  uint64_t offset;
  uint64_t bytes;
};

inline bool sendAll(int socket, const void* data, size_t bytes) {
  return ::send(socket, data, bytes, MSG_NOSIGNAL) == static_cast<ssize_t>(bytes);
}

inline bool receiveAll(int socket, void* data, size_t bytes) {
  return bytes == 0 || ::recv(socket, data, bytes, MSG_WAITALL) == static_cast<ssize_t>(bytes);
}

// Sends text with up to four descriptors.
inline bool sendWithDescriptors(int socket, std::string_view text, std::span<const int> descriptors) {
  iovec piece{const_cast<char*>(text.data()), text.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(4 * sizeof(int))> control{};
  const cmsghdr header{CMSG_LEN(descriptors.size_bytes()), SOL_SOCKET, SCM_RIGHTS};
  std::memcpy(control.data(), &header, sizeof header);
  std::memcpy(&control[CMSG_LEN(0)], descriptors.data(), descriptors.size_bytes());
  const msghdr message{nullptr, 0, &piece, 1, control.data(), CMSG_SPACE(descriptors.size_bytes()), 0};
  return ::sendmsg(socket, &message, MSG_NOSIGNAL) == static_cast<ssize_t>(text.size());
}

}  // namespace vmfork::test
