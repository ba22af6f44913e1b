#pragma once

#include <functional>
#include <optional>
#include <string>

#include "testing/simulator/event-loop.hpp"

namespace vmfork::simulator {

struct Request {
  std::string method;
  std::string path;
  std::string body;
};

struct Response {
  int status = 204;
  std::string body = {};
  bool isDeprecated = false;
  // When set, the process exits with this reason once the reply is out.
  std::string fatalReason = {};
};

// Firecracker's dialect of HTTP/1.1 on a Unix socket.
class HttpServer {
 public:
  using Handler = std::function<Response(const Request&)>;

  HttpServer(EventLoop& loop, const std::string& path, size_t maxBodyBytes, Handler handler);

 private:
  struct Connection {
    Descriptor socket;
    std::string received;
    bool wasToldToContinue = false;
  };

  void accept();
  bool serve(Connection& connection);
  std::optional<Request> takeRequest(Connection& connection) const;

  EventLoop& loop_;
  Descriptor listener_;
  size_t maxBodyBytes_;
  Handler handler_;
  int connections_ = 0;
};

}  // namespace vmfork::simulator
