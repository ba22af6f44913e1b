#pragma once

#include <poll.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "json/json.hpp"

// Frames and their fields. docs/agent-protocol.md describes them.
namespace vmfork::agent {

constexpr size_t kMaxHeaderBytes = size_t{1} << 20;
constexpr size_t kMaxBodyBytes = size_t{256} << 10;

using Variables = std::map<std::string, std::string>;

// Writes a JSON object.
class Fields {
 public:
  Fields& text(std::string_view name, std::string_view value);
  Fields& number(std::string_view name, int64_t value);
  Fields& flag(std::string_view name, bool value);
  Fields& texts(std::string_view name, const std::vector<std::string>& values);
  Fields& object(std::string_view name, const Fields& value);
  std::string json() const { return "{" + members_ + "}"; }

 private:
  Fields& add(std::string_view name, std::string_view json);

  std::string members_;
};

struct Reply {
  Fields fields{};
  std::string body{};
};

// Empty while a request has to wait. Its handler is then called again after each event.
using Answer = std::optional<Reply>;

// The accessors throw for a field of the wrong type, and for a missing one that has no fallback.
struct Request {
  json::Value header;
  std::string body;

  // What a handler keeps from one call to the next.
  uint64_t progress = 0;
  pollfd waitsFor{.fd = -1, .events = 0, .revents = 0};

  bool has(std::string_view name) const { return header.find(name) != nullptr; }
  bool flag(std::string_view name) const;
  uint64_t number(std::string_view name, uint64_t max = (uint64_t{1} << 53)) const;
  std::string text(std::string_view name) const;
  std::string textOr(std::string_view name, const std::string& fallback) const;
  // These three are empty if the field is missing.
  std::vector<std::string> texts(std::string_view name) const;
  std::vector<uint64_t> numbers(std::string_view name) const;
  Variables variables(std::string_view name) const;

  // Writes what is left of the body. Returns false, and waits for `fd`, if that would block.
  bool writeBodyTo(int fd, const std::string& name);
};

// Removes one frame from the front of `bytes` if it is whole. Throws if it is malformed.
std::optional<Request> takeFrame(std::string_view& bytes);
std::string encodeFrame(uint64_t id, Reply reply);
// Describes the exception being handled.
Reply failureReply();

}  // namespace vmfork::agent
