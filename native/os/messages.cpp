#include "os/messages.hpp"

#include <sys/socket.h>

#include <array>
#include <cstring>

#include "os/error.hpp"

namespace vmfork {
namespace {

struct Envelope {
  Envelope(const char* text, size_t bytes, size_t files) : piece{const_cast<char*>(text), bytes} {
    header.msg_iov = &piece;
    header.msg_iovlen = 1;
    header.msg_control = files > 0 ? control.data() : nullptr;
    header.msg_controllen = files > 0 ? CMSG_SPACE(files * sizeof(int)) : 0;
  }
  Envelope(const Envelope&) = delete;
  Envelope& operator=(const Envelope&) = delete;

  iovec piece;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMaxMessageFiles * sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

bool sendMessage(int socket, std::string_view text, std::span<const int> files) {
  if (text.size() > kMaxMessageBytes || files.size() > kMaxMessageFiles) {
    throw systemError("send", "a message", EMSGSIZE);
  }
  Envelope envelope(text.data(), text.size(), files.size());
  if (cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header)) {
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(files.size_bytes());
    std::memcpy(CMSG_DATA(rights), files.data(), files.size_bytes());
  }
  if (retryInterrupted([&] { return ::sendmsg(socket, &envelope.header, MSG_NOSIGNAL); }) >= 0) return true;
  if (errno == EAGAIN) return false;
  if (errno == EPIPE || errno == ECONNRESET) return true;
  throw systemError("send", "a message");
}

std::optional<Message> receiveMessage(int socket) {
  std::array<char, kMaxMessageBytes> text;
  Envelope envelope(text.data(), text.size(), kMaxMessageFiles);
  const ssize_t bytes =
      retryInterrupted([&] { return ::recvmsg(socket, &envelope.header, MSG_CMSG_CLOEXEC); });
  if (bytes < 0 && errno == EAGAIN) return std::nullopt;
  if (bytes < 0 && errno == ECONNRESET) return Message{};
  check(bytes, "receipt", "a message");

  Message message;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header); rights && rights->cmsg_type == SCM_RIGHTS) {
    for (size_t done = 0; CMSG_LEN(done) < rights->cmsg_len; done += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(rights) + done, sizeof fd);
      message.files.emplace_back(fd);
    }
  }
  message.text.assign(text.data(), bytes);
  message.lacksFiles = (envelope.header.msg_flags & MSG_CTRUNC) != 0;
  return message;
}

}  // namespace vmfork
