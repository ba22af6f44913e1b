#include "firecracker/api-connection.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "os/error.hpp"

namespace vmfork {
namespace {

constexpr size_t kMaxReplyBytes = size_t{1} << 20;
// How soon a wait notices that the engine is stopping.
constexpr std::chrono::milliseconds kCancelCheckPeriod(100);

[[noreturn]] void refuse() {
  throw Error("FIRECRACKER_API",
              "The socket does not speak Firecracker's API. Give the path of its --api-sock.");
}

[[noreturn]] void reportClosed() {
  throw Error("FIRECRACKER_EXITED", "Firecracker closed its API connection.");
}

size_t numberAfter(std::string_view text, size_t position, size_t max) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(' ', position)));
  size_t value = 0;
  if (std::from_chars(text.begin(), text.end(), value).ec != std::errc() || value > max) refuse();
  return value;
}

}  // namespace

std::optional<ApiReply> takeReply(std::string& received) {
  constexpr std::string_view kStart = "HTTP/1.";
  constexpr std::string_view kBlankLine = "\r\n\r\n";
  constexpr std::string_view kLength = "\r\ncontent-length:";
  if (!received.starts_with(kStart.substr(0, received.size()))) refuse();
  const size_t headBytes = received.find(kBlankLine);
  if (std::min(headBytes, received.size()) > kMaxReplyBytes) refuse();
  if (headBytes == std::string::npos) return std::nullopt;

  std::string head = received.substr(0, headBytes);
  std::ranges::transform(head, head.begin(), [](char c) { return c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c; });
  const size_t status = numberAfter(head, kStart.size() + 1, 599);
  // An interim reply would pass for a success, and put every later one out of step.
  if (status < 200) refuse();
  const size_t length = head.find(kLength);
  const size_t bodyBytes =
      length == std::string::npos ? 0 : numberAfter(head, length + kLength.size(), kMaxReplyBytes);
  const size_t bodyStart = headBytes + kBlankLine.size();
  if (received.size() < bodyStart + bodyBytes) return std::nullopt;

  ApiReply reply{static_cast<int>(status), received.substr(bodyStart, bodyBytes)};
  received.erase(0, bodyStart + bodyBytes);
  return reply;
}

std::vector<ApiReply> ApiConnection::exchange(std::span<const std::string> requests, Clock::duration timeout,
                                              const std::string& undo) {
  const Clock::time_point deadline = Clock::now() + timeout;
  // Replies that came too late for an earlier exchange go first, so requests cannot pile up either.
  collectReplies(deadline);
  try {
    for (const std::string& request : requests) queue(request);
    return collectReplies(deadline);
  } catch (...) {
    if (!undo.empty()) queue(undo);
    send();
    throw;
  }
}

void ApiConnection::shutDown() const {
  ::shutdown(fd(), SHUT_RDWR);
}

void ApiConnection::queue(const std::string& request) {
  unsent_ += request;
  ++owedReplies_;
}

std::vector<ApiReply> ApiConnection::collectReplies(Clock::time_point deadline) {
  std::vector<ApiReply> replies;
  while (owedReplies_ > 0) {
    send();
    if (auto reply = takeReply(received_)) {
      replies.push_back(std::move(*reply));
      --owedReplies_;
      continue;
    }
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    pollfd ready{
        .fd = fd(), .events = static_cast<short>(unsent_.empty() ? POLLIN : POLLIN | POLLOUT), .revents = 0};
    // A reply that is there counts even after the deadline: it may be this thread that was held up.
    if (::poll(&ready, 1, static_cast<int>(std::clamp(left, {}, kCancelCheckPeriod).count())) > 0) {
      receive();
    } else if (isStopping_) {
      throw aborted();
    } else if (left.count() <= 0) {
      throw Error("TIMEOUT", "Firecracker did not answer in time.");
    }
  }
  return replies;
}

void ApiConnection::send() {
  if (unsent_.empty()) return;
  const ssize_t count = ::send(fd(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
  if (count < 0 && errno != EAGAIN && errno != EINTR) reportClosed();
  unsent_.erase(0, std::max<ssize_t>(count, 0));
}

void ApiConnection::receive() {
  std::array<char, 4096> bytes;
  const ssize_t count = ::recv(fd(), bytes.data(), bytes.size(), 0);
  if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) reportClosed();
  received_.append(bytes.data(), std::max<ssize_t>(count, 0));
}

}  // namespace vmfork
