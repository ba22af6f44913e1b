#pragma once

#include "binding/runtime.hpp"
#include "pages/pending-layer.hpp"

// lib/base/native-types.ts describes every export, and TypeScript checks users' arguments before they come
// here.
namespace vmfork::binding {

using Arguments = Napi::CallbackInfo;
using Export = Napi::Value (*)(const Arguments&, Runtime&);

class Exports {
 public:
  explicit Exports(Napi::Object object) : object_(object) {}
  void add(const char* name, Export function);

 private:
  Napi::Object object_;
};

void exportImages(Exports& exports);
void exportPartialLayers(Exports& exports);
void exportDisks(Exports& exports);
void exportGuests(Exports& exports);
void exportFirecracker(Exports& exports);
void exportSystem(Exports& exports);

inline std::string textOf(const Napi::Value& value) {
  return value.As<Napi::String>();
}
inline uint64_t integerOf(const Napi::Value& value) {
  return value.As<Napi::Number>().Int64Value();
}
inline bool flagOf(const Napi::Value& value) {
  return value.As<Napi::Boolean>();
}

template <typename Convert>
auto listOf(const Napi::Value& value, Convert convert) {
  const auto array = value.As<Napi::Array>();
  std::vector<decltype(convert(value))> items;
  items.reserve(array.Length());
  for (uint32_t i = 0; i < array.Length(); ++i) items.push_back(convert(array.Get(i)));
  return items;
}

template <typename Items, typename Convert>
Napi::Array arrayOf(Napi::Env env, const Items& items, Convert convert) {
  Napi::Array array = Napi::Array::New(env);
  for (const auto& item : items) array.Set(array.Length(), convert(item));
  return array;
}

inline Napi::Value number(Napi::Env env, uint64_t value) {
  return Napi::Number::New(env, static_cast<double>(value));
}

// The second and third arguments.
inline PageRange pagesOf(const Arguments& arguments) {
  return {static_cast<PageNumber>(integerOf(arguments[1])), static_cast<uint32_t>(integerOf(arguments[2]))};
}

// All of a NativeLayer that does not depend on an image.
Napi::Object describeLayer(Napi::Env env, const LayerPtr& layer);

// Reads `{ path }` or `{ dir }`. The function that it returns touches the disk, so it belongs on a pool.
std::function<LayerTarget()> targetOf(const Napi::Value& value);

}  // namespace vmfork::binding
