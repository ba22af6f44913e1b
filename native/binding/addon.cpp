#include <malloc.h>

#include "binding/exports.hpp"

namespace vmfork::binding {

void Exports::add(const char* name, Export function) {
  const auto call = [function](const Arguments& arguments) -> Napi::Value {
    Runtime& runtime = Runtime::of(arguments.Env());
    try {
      return function(arguments, runtime);
    } catch (const Napi::Error&) {
      throw;
    } catch (...) {
      throw Napi::Error(arguments.Env(), runtime.toJavaScript(arguments.Env(), currentError()));
    }
  };
  object_.Set(name, Napi::Function::New(object_.Env(), call, name));
}

namespace {

Napi::Value setErrorHandlers(const Arguments& arguments, Runtime& runtime) {
  runtime.setErrorHandlers(arguments[0].As<Napi::Function>(), arguments[1].As<Napi::Function>());
  return {};
}

Napi::Value holdProcess(const Arguments& arguments, Runtime& runtime) {
  runtime.holdProcess(arguments.Env(), arguments[0].As<Napi::Number>());
  return {};
}

Napi::Value release(const Arguments& arguments, Runtime& runtime) {
  std::vector<std::shared_ptr<const void>> objects;
  objects.reserve(arguments.Length());
  for (size_t i = 0; i < arguments.Length(); ++i) objects.push_back(std::move(handleOf(arguments[i]).object));
  return runtime.run(arguments.Env(), runtime.engine.janitor,
                     [objects = std::move(objects)] { return Delivery(); });
}

// glibc keeps what each thread has freed in that thread's arena, until it is asked for it.
Napi::Value trimHeap(const Arguments& arguments, Runtime& runtime) {
  return runtime.run(arguments.Env(), runtime.engine.janitor, [] {
#ifdef __GLIBC__
    ::malloc_trim(0);
#endif
    return Delivery();
  });
}

// For objects that cost nothing to free.
Napi::Value drop(const Arguments& arguments, Runtime&) {
  handleOf(arguments[0]).object.reset();
  return {};
}

Napi::Object initialise(Napi::Env env, Napi::Object object) {
  try {
    Runtime::install(env);
  } catch (...) {
    throw Napi::Error::New(env, currentError().what());
  }
  Exports exports(object);
  exports.add("setErrorHandlers", setErrorHandlers);
  exports.add("holdProcess", holdProcess);
  exports.add("release", release);
  exports.add("trimHeap", trimHeap);
  exports.add("drop", drop);
  exportImages(exports);
  exportPartialLayers(exports);
  exportDisks(exports);
  exportGuests(exports);
  exportFirecracker(exports);
  exportSystem(exports);
  return object;
}

}  // namespace

NODE_API_MODULE(vmfork, initialise)

}  // namespace vmfork::binding
