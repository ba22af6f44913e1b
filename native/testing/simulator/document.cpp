#include "testing/simulator/document.hpp"

namespace vmfork::simulator {

const Value& at(const Value& object, std::string_view name) {
  static const Value kNull;
  const Value* found = object.find(name);
  return found != nullptr ? *found : kNull;
}

bool has(const Value& object, std::string_view name) {
  return at(object, name).kind != Value::Kind::Null;
}

uint64_t numberAt(const Value& object, std::string_view name) {
  return at(object, name).asUnsigned().value_or(0);
}

bool flagAt(const Value& object, std::string_view name) {
  return at(object, name).text == "true";
}

Value& put(Value& object, std::string_view name, Value value) {
  value.key = name;
  return slot(object, name) = std::move(value);
}

Value& slot(Value& object, std::string_view name) {
  object.kind = Value::Kind::Object;
  for (Value& item : object.items) {
    if (item.key == name) return item;
  }
  Value& added = object.items.emplace_back();
  added.key = name;
  return added;
}

std::string quoted(std::string_view text) {
  std::string out = "\"";
  for (const char letter : text) {
    if (const auto code = static_cast<unsigned char>(letter); code < ' ') {
      out += {'\\', 'u', '0', '0', "01"[code / 16], "0123456789abcdef"[code % 16]};
      continue;
    }
    if (letter == '"' || letter == '\\') out += '\\';
    out += letter;
  }
  return out + '"';
}

std::string toText(const Value& value) {
  if (value.kind == Value::Kind::Null) return "null";
  if (value.kind == Value::Kind::String) return quoted(value.text);
  const bool isObject = value.kind == Value::Kind::Object;
  if (!isObject && value.kind != Value::Kind::Array) return value.text;
  std::string out(1, isObject ? '{' : '[');
  for (const Value& item : value.items) {
    if (out.size() > 1) out += ',';
    if (isObject) out += quoted(item.key) + ':';
    out += toText(item);
  }
  return out + (isObject ? '}' : ']');
}

}  // namespace vmfork::simulator
