#include "json/json.hpp"

#include <charconv>

namespace vmfork::json {
namespace {

constexpr int kMaxDepth = 32;

class Parser {
 public:
  explicit Parser(std::string_view text) : rest_(text) {}

  Parsed run() {
    Parsed parsed;
    if (!value(parsed.value, 0)) return {ranOut_ ? Status::Incomplete : Status::Malformed, {}};
    skipSpace();
    parsed.status = rest_.empty() ? Status::Complete : Status::Malformed;
    return parsed;
  }

 private:
  bool value(Value& out, int depth) {
    skipSpace();
    if (depth > kMaxDepth || !hasMore()) return false;
    switch (rest_.front()) {
      case '[':
        return container(out, Value::Kind::Array, ']', depth);
      case '{':
        return container(out, Value::Kind::Object, '}', depth);
      case '"':
        out.kind = Value::Kind::String;
        return string(out.text);
      case 't':
        return word(out, Value::Kind::Boolean, "true");
      case 'f':
        return word(out, Value::Kind::Boolean, "false");
      case 'n':
        return word(out, Value::Kind::Null, "null");
      default:
        return number(out);
    }
  }

  bool container(Value& out, Value::Kind kind, char closer, int depth) {
    out.kind = kind;
    rest_.remove_prefix(1);
    if (takeToken(closer)) return true;
    do {
      Value& item = out.items.emplace_back();
      skipSpace();
      if (kind == Value::Kind::Object && !(string(item.key) && takeToken(':'))) return false;
      if (!value(item, depth + 1)) return false;
    } while (takeToken(','));
    return takeToken(closer);
  }

  bool string(std::string& out) {
    if (!take('"')) return false;
    while (hasMore()) {
      const char letter = next();
      if (letter == '"') return true;
      if (static_cast<unsigned char>(letter) < ' ') return false;
      if (letter != '\\') {
        out += letter;
      } else if (!escape(out)) {
        return false;
      }
    }
    return false;
  }

  bool escape(std::string& out) {
    if (!hasMore()) return false;
    const char letter = next();
    if (letter == 'u') return codeUnit(out);
    const size_t index = std::string_view("\"\\/bfnrt").find(letter);
    if (index == std::string_view::npos) return false;
    out += "\"\\/\b\f\n\r\t"[index];
    return true;
  }

  // Surrogate pairs are not joined: Firecracker and Node both write such characters unescaped.
  bool codeUnit(std::string& out) {
    unsigned unit = 0;
    for (int count = 0; count < 4; ++count) {
      unsigned digit = 0;
      if (!hasMore() || std::from_chars(rest_.data(), rest_.data() + 1, digit, 16).ec != std::errc())
        return false;
      rest_.remove_prefix(1);
      unit = unit * 16 + digit;
    }
    if (unit >= 0x800) out += static_cast<char>(0xE0 | unit >> 12);
    if (unit >= 0x80) out += static_cast<char>((unit >= 0x800 ? 0x80 : 0xC0) | (unit >> 6 & 0x3F));
    out += static_cast<char>(unit >= 0x80 ? 0x80 | (unit & 0x3F) : unit);
    return true;
  }

  bool word(Value& out, Value::Kind kind, std::string_view spelling) {
    out.kind = kind;
    out.text = spelling;
    for (const char letter : spelling) {
      if (!take(letter)) return false;
    }
    return true;
  }

  bool number(Value& out) {
    out.kind = Value::Kind::Number;
    const char* start = rest_.data();
    take('-');
    if (!take('0') && !digits()) return false;
    if (take('.') && !digits()) return false;
    if (take('e') || take('E')) {
      if (!take('+')) take('-');
      if (!digits()) return false;
    }
    out.text.assign(start, rest_.data());
    return true;
  }

  bool digits() {
    if (!hasMore()) return false;
    const size_t count = std::min(rest_.find_first_not_of("0123456789"), rest_.size());
    rest_.remove_prefix(count);
    return count > 0;
  }

  bool hasMore() {
    ranOut_ = rest_.empty();
    return !ranOut_;
  }

  char next() {
    const char letter = rest_.front();
    rest_.remove_prefix(1);
    return letter;
  }

  bool take(char letter) {
    if (!hasMore() || rest_.front() != letter) return false;
    rest_.remove_prefix(1);
    return true;
  }

  bool takeToken(char letter) {
    skipSpace();
    return take(letter);
  }

  void skipSpace() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size())); }

  std::string_view rest_;
  bool ranOut_ = false;
};

}  // namespace

const Value* Value::find(std::string_view name) const {
  if (kind != Kind::Object) return nullptr;
  for (const Value& item : items) {
    if (item.key == name) return &item;
  }
  return nullptr;
}

std::optional<uint64_t> Value::asUnsigned() const {
  uint64_t number = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  if (kind != Kind::Number || error != std::errc() || stop != end) return std::nullopt;
  return number;
}

Parsed parse(std::string_view text) {
  return Parser(text).run();
}

}  // namespace vmfork::json
