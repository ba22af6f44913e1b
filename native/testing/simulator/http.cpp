#include "testing/simulator/http.hpp"

#include <sys/epoll.h>

#include <algorithm>
#include <charconv>
#include <memory>
#include <vector>

#include "testing/simulator/log.hpp"
#include "testing/simulator/refusal.hpp"
#include "testing/simulator/sockets.hpp"

namespace vmfork::simulator {
namespace {

constexpr int kMaxConnections = 10;
constexpr size_t kMaxLineBytes = 1024;

std::string format(const Response& response) {
  std::string text = "HTTP/1.1 " + std::to_string(response.status) + " \r\nServer: Firecracker API\r\n";
  text += response.status == 503 ? "Connection: close\r\n" : "Connection: keep-alive\r\n";
  if (response.isDeprecated) text += "Deprecation: true\r\n";
  if (!response.body.empty()) {
    text +=
        "Content-Type: application/json\r\nContent-Length: " + std::to_string(response.body.size()) + "\r\n";
  }
  return text + "\r\n" + response.body;
}

// Gives nothing while the line is unfinished.
std::optional<std::string> takeLine(std::string_view& rest) {
  const std::string_view line = rest.substr(0, rest.find("\r\n"));
  if (line.size() + 2 > kMaxLineBytes) throw Refusal("A line is too long.");
  if (line.size() == rest.size()) return std::nullopt;
  rest.remove_prefix(line.size() + 2);
  return std::string(line);
}

Request parseRequestLine(const std::string& line) {
  const size_t first = line.find(' ');
  const size_t last = line.rfind(' ');
  if (first == last || !(line.ends_with(" HTTP/1.1") || line.ends_with(" HTTP/1.0"))) {
    throw Refusal("Invalid request.");
  }
  Request request{line.substr(0, first), line.substr(first + 1, last - first - 1), ""};
  for (const char* method : {"GET", "PUT", "PATCH", "DELETE"}) {
    if (request.method == method) return request;
  }
  throw Refusal("Invalid HTTP Method: Unsupported HTTP method.");
}

struct Headers {
  size_t bodyBytes = 0;
  bool expectsContinue = false;

  void add(std::string line) {
    std::erase(line, ' ');
    std::ranges::transform(line, line.begin(), [](unsigned char letter) { return std::tolower(letter); });
    const size_t colon = line.find(':');
    if (colon == std::string::npos) throw Refusal("Invalid header.");
    expectsContinue |= line == "expect:100-continue";
    if (!line.starts_with("content-length:")) return;
    const auto [stop, error] = std::from_chars(line.data() + colon + 1, line.data() + line.size(), bodyBytes);
    if (error != std::errc() || *stop != '\0') throw Refusal("Invalid header.");
  }
};

}  // namespace

HttpServer::HttpServer(EventLoop& loop, const std::string& path, size_t maxBodyBytes, Handler handler)
    : loop_(loop),
      listener_(inContext("Failed to open the API socket at: " + path, [&] { return listenAt(path); })),
      maxBodyBytes_(maxBodyBytes),
      handler_(std::move(handler)) {
  loop_.watch(listener_.get(), EPOLLIN, [this] {
    accept();
    return true;
  });
}

void HttpServer::accept() {
  const auto connection = std::make_shared<Connection>();
  connection->socket = acceptFrom(listener_);
  if (!connection->socket) return;
  if (connections_ == kMaxConnections) {
    sendText(connection->socket, format({503, R"({ "error": "Too many open connections" })"}));
    return;
  }
  ++connections_;
  loop_.watch(connection->socket.get(), EPOLLIN, [this, connection] {
    const bool isOpen = serve(*connection);
    if (!isOpen) --connections_;
    return isOpen;
  });
}

bool HttpServer::serve(Connection& connection) {
  char bytes[4096];
  const ssize_t count = ::read(connection.socket.get(), bytes, sizeof bytes);
  if (count <= 0) return false;
  connection.received.append(bytes, count);

  std::vector<Request> requests;
  try {
    while (auto request = takeRequest(connection)) requests.push_back(std::move(*request));
  } catch (const Refusal& refusal) {
    connection.received.clear();
    // The raw newline makes this invalid JSON, as Firecracker's is.
    const std::string body = std::string("{ \"error\": \"") + refusal.what() +
                             "\nAll previous unanswered requests will be dropped.\" }";
    return sendText(connection.socket, format({400, body}));
  }
  for (const Request& request : requests) {
    const Response response = handler_(request);
    sendText(connection.socket, format(response));
    if (!response.fatalReason.empty()) exitWith(kExitFailure, response.fatalReason);
  }
  return true;
}

std::optional<Request> HttpServer::takeRequest(Connection& connection) const {
  std::string_view rest = connection.received;
  std::optional<std::string> line = takeLine(rest);
  if (!line) return std::nullopt;
  Request request = parseRequestLine(*line);
  Headers headers;
  for (line = takeLine(rest); line && !line->empty(); line = takeLine(rest)) headers.add(*line);
  if (!line) return std::nullopt;
  if (headers.bodyBytes > maxBodyBytes_) {
    throw Refusal("Request payload with size " + std::to_string(headers.bodyBytes) +
                  " is larger than the limit of " + std::to_string(maxBodyBytes_) + " allowed by server.");
  }
  if (rest.size() < headers.bodyBytes) {
    if (headers.expectsContinue && !std::exchange(connection.wasToldToContinue, true)) {
      sendText(connection.socket, format({100}));
    }
    return std::nullopt;
  }
  request.body = rest.substr(0, headers.bodyBytes);
  connection.received = std::string(rest.substr(headers.bodyBytes));
  connection.wasToldToContinue = false;
  return request;
}

}  // namespace vmfork::simulator
