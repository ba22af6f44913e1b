#pragma once

#include <fcntl.h>

#include "firecracker/api-connection.hpp"
#include "guest-protocol.hpp"
#include "layers.hpp"
#include "os/unix-listener.hpp"

namespace vmfork::test {

inline std::string httpReply(int status, const std::string& body = "") {
  const std::string length = body.empty() ? "" : "Content-Length: " + std::to_string(body.size()) + "\r\n";
  return "HTTP/1.1 " + std::to_string(status) + " \r\nServer: Firecracker API\r\n" + length + "\r\n" + body;
}

// A connection whose far end the test plays. The client never looks inside a request, so each is one line.
class FakeFirecracker {
 public:
  FakeFirecracker(const std::string& path, const Cancelled& isStopping)
      : listener_(path, {}), api_(connectTo(path), isStopping), peer_(listener_.accept()) {
    const timeval patience{kPatience.count(), 0};
    check(::fcntl(peer_.get(), F_SETFL, 0), "fcntl");
    check(::setsockopt(peer_.get(), SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience), "setsockopt");
  }

  ApiConnection& api() { return api_; }

  // Waits for the next request. It is empty if none comes.
  std::string next() const {
    std::string line;
    for (char letter = 0; receiveAll(peer_.get(), &letter, 1) && letter != '\n';) line += letter;
    return line;
  }

  bool isQuiet() const {
    char letter = 0;
    return ::recv(peer_.get(), &letter, 1, MSG_PEEK | MSG_DONTWAIT) <= 0;
  }

  void send(const std::string& bytes) const { EXPECT_TRUE(sendAll(peer_.get(), bytes.data(), bytes.size())); }

  void answer(const std::string& request, int status = 204, const std::string& body = "") const {
    EXPECT_EQ(next(), request);
    send(httpReply(status, body));
  }

  void exit() { peer_.reset(); }

 private:
  UnixListener listener_;
  ApiConnection api_;
  Descriptor peer_;
};

}  // namespace vmfork::test
