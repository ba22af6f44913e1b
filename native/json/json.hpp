#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// A small JSON reader. The addon compiles on users' machines, where no C++ JSON library can be assumed.
namespace vmfork::json {

struct Value {
  enum class Kind { Null, Boolean, Number, String, Array, Object };

  Kind kind = Kind::Null;
  std::string key;           // set on the members of an object
  std::string text;          // a string's decoded bytes, or the spelling of a number or boolean
  std::vector<Value> items;  // an array's elements or an object's members

  const Value* find(std::string_view name) const;
  std::optional<uint64_t> asUnsigned() const;
};

// Incomplete means that more bytes could still make the text valid.
enum class Status { Complete, Incomplete, Malformed };

struct Parsed {
  Status status = Status::Malformed;
  Value value;
};

Parsed parse(std::string_view text);

}  // namespace vmfork::json
