#include "agent/wire.hpp"

#include <algorithm>

#include "agent/system.hpp"

namespace vmfork::agent {
namespace {

using Kind = json::Value::Kind;
constexpr size_t kPrefixBytes = 8;

std::string quote(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string quoted = "\"";
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    if (byte < ' ' || letter == '"' || letter == '\\') {
      quoted.append("\\u00").append({kDigits[byte >> 4], kDigits[byte & 15]});
    } else {
      quoted += letter;
    }
  }
  return quoted + '"';
}

Error badField(std::string_view name) {
  return {"GUEST_PROTOCOL", "The field " + std::string(name) + " of a request is missing or malformed."};
}

// System calls would cut text at a NUL.
std::string toText(const json::Value* value, std::string_view name) {
  if (!value || value->kind != Kind::String || value->text.find('\0') != std::string::npos) {
    throw badField(name);
  }
  return value->text;
}

uint64_t toNumber(const json::Value* value, std::string_view name) {
  const auto number = value ? value->asUnsigned() : std::nullopt;
  if (!number) throw badField(name);
  return *number;
}

const std::vector<json::Value>& itemsOf(const json::Value& header, std::string_view name, Kind kind) {
  static const std::vector<json::Value> none;
  const json::Value* value = header.find(name);
  if (value && value->kind != kind) throw badField(name);
  return value ? value->items : none;
}

size_t readLength(std::string_view bytes) {
  size_t length = 0;
  for (const char byte : bytes.substr(0, 4)) length = length << 8 | static_cast<unsigned char>(byte);
  return length;
}

void appendLength(std::string& bytes, size_t length) {
  for (const int shift : {24, 16, 8, 0}) bytes += static_cast<char>(length >> shift);
}

}  // namespace

Fields& Fields::add(std::string_view name, std::string_view json) {
  members_.append(members_.empty() ? "" : ",").append(quote(name)).append(":").append(json);
  return *this;
}

Fields& Fields::text(std::string_view name, std::string_view value) {
  return add(name, quote(value));
}

Fields& Fields::number(std::string_view name, int64_t value) {
  return add(name, std::to_string(value));
}

Fields& Fields::flag(std::string_view name, bool value) {
  return add(name, value ? "true" : "false");
}

Fields& Fields::texts(std::string_view name, const std::vector<std::string>& values) {
  std::string list;
  for (const std::string& value : values) list.append(list.empty() ? "" : ",").append(quote(value));
  return add(name, "[" + list + "]");
}

Fields& Fields::object(std::string_view name, const Fields& value) {
  return add(name, value.json());
}

bool Request::flag(std::string_view name) const {
  const json::Value* value = header.find(name);
  if (value && value->kind != Kind::Boolean) throw badField(name);
  return value && value->text == "true";
}

uint64_t Request::number(std::string_view name, uint64_t max) const {
  const uint64_t value = toNumber(header.find(name), name);
  if (value > max) throw badField(name);
  return value;
}

std::string Request::text(std::string_view name) const {
  return toText(header.find(name), name);
}

std::string Request::textOr(std::string_view name, const std::string& fallback) const {
  return has(name) ? text(name) : fallback;
}

std::vector<std::string> Request::texts(std::string_view name) const {
  std::vector<std::string> values;
  for (const json::Value& item : itemsOf(header, name, Kind::Array)) values.push_back(toText(&item, name));
  return values;
}

std::vector<uint64_t> Request::numbers(std::string_view name) const {
  std::vector<uint64_t> values;
  for (const json::Value& item : itemsOf(header, name, Kind::Array)) values.push_back(toNumber(&item, name));
  return values;
}

Variables Request::variables(std::string_view name) const {
  Variables values;
  for (const json::Value& item : itemsOf(header, name, Kind::Object)) values[item.key] = toText(&item, name);
  return values;
}

bool Request::writeBodyTo(int fd, const std::string& name) {
  while (progress < body.size()) {
    const ssize_t count = write(fd, body.data() + progress, body.size() - progress);
    if (count < 0 && errno == EAGAIN) {
      waitsFor = {.fd = fd, .events = POLLOUT, .revents = 0};
      return false;
    }
    if (count == 0) throw systemError("write", name, EIO);
    progress += check(count, "write", name.c_str());
  }
  return true;
}

std::optional<Request> takeFrame(std::string_view& bytes) {
  if (bytes.size() < kPrefixBytes) return std::nullopt;
  const size_t headerBytes = readLength(bytes);
  const size_t bodyBytes = readLength(bytes.substr(4));
  if (headerBytes > kMaxHeaderBytes || bodyBytes > kMaxBodyBytes) {
    throw Error("GUEST_PROTOCOL", "A frame is too long.");
  }
  if (bytes.size() < kPrefixBytes + headerBytes + bodyBytes) return std::nullopt;
  json::Parsed parsed = json::parse(bytes.substr(kPrefixBytes, headerBytes));
  if (parsed.status != json::Status::Complete || parsed.value.kind != Kind::Object) {
    throw Error("GUEST_PROTOCOL", "A frame's header is not a JSON object.");
  }
  Request request{std::move(parsed.value), std::string(bytes.substr(kPrefixBytes + headerBytes, bodyBytes))};
  bytes.remove_prefix(kPrefixBytes + headerBytes + bodyBytes);
  return request;
}

std::string encodeFrame(uint64_t id, Reply reply) {
  const std::string header = reply.fields.number("id", static_cast<int64_t>(id)).json();
  std::string frame;
  appendLength(frame, header.size());
  appendLength(frame, reply.body.size());
  return frame.append(header).append(reply.body);
}

Reply failureReply() {
  constexpr size_t kMaxMessageBytes = 8192;
  const Error error = currentError();
  Reply reply;
  reply.fields.text("error", error.code()).number("errno", error.errorNumber());
  reply.fields.text("message", std::string_view(error.what()).substr(0, kMaxMessageBytes));
  return reply;
}

}  // namespace vmfork::agent
