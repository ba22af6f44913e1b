#pragma once

#include "json/json.hpp"

// Reading, editing and writing the JSON values that hold requests and the VM's configuration.
namespace vmfork::simulator {

using json::Value;

// A missing member is null, which reads as "", 0, false or an empty list.
const Value& at(const Value& object, std::string_view name);
bool has(const Value& object, std::string_view name);
uint64_t numberAt(const Value& object, std::string_view name);
bool flagAt(const Value& object, std::string_view name);

// Adds or replaces a member.
Value& put(Value& object, std::string_view name, Value value);
// Gives the member, which is added as null if it is missing.
Value& slot(Value& object, std::string_view name);

std::string quoted(std::string_view text);
std::string toText(const Value& value);

}  // namespace vmfork::simulator
