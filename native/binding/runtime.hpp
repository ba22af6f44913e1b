#pragma once

#include <napi.h>

#include <typeinfo>

#include "os/outcome.hpp"
#include "uffd/engine.hpp"

namespace vmfork::binding {

// Makes a JavaScript value, on JavaScript's thread. An empty one gives undefined.
using Delivery = std::function<Napi::Value(Napi::Env)>;

// All that the addon holds for one JavaScript environment: the engine, and the way back from its threads.
class Runtime : public std::enable_shared_from_this<Runtime> {
 public:
  // Whether an unsettled promise keeps the process alive.
  enum class Hold { Process, Nothing };

  // Settles one promise, from any thread. A plain value, so that native objects can keep it.
  class Reply {
   public:
    void resolve(Delivery delivery = {}) const noexcept;
    void reject(const Error& error) const noexcept;
    void settle(const Outcome::Failure& failure) const noexcept { failure ? reject(*failure) : resolve(); }

   private:
    friend class Runtime;
    Runtime* runtime_ = nullptr;
    uint64_t id_ = 0;
  };

  static void install(Napi::Env env);
  static Runtime& of(Napi::Env env);

  // Calls `start` with the reply to the promise that it returns.
  Napi::Value promise(Napi::Env env, Hold hold, const std::function<void(Reply)>& start);
  // Runs work on one of the engine's pools.
  Napi::Value run(Napi::Env env, TaskPool& pool, std::function<Delivery()> work);
  // Runs a call on JavaScript's thread, unless that has ended. Any thread may do this.
  void post(std::function<void(Napi::Env)> call) noexcept;

  void holdProcess(Napi::Env env, int change);
  void setErrorHandlers(Napi::Function factory, Napi::Function listener);
  Napi::Value toJavaScript(Napi::Env env, const Error& error) const;
  void setGuestListener(Napi::Function listener) { guestListener_ = Napi::Persistent(listener); }
  const Napi::FunctionReference& guestListener() const { return guestListener_; }
  void setFetchListener(Napi::Function listener) { fetchListener_ = Napi::Persistent(listener); }
  const Napi::FunctionReference& fetchListener() const { return fetchListener_; }

 private:
  using Call = std::function<void(Napi::Env)>;
  static void deliver(Napi::Env env, Napi::Function, std::nullptr_t*, Call* call);
  using Mailbox = Napi::TypedThreadSafeFunction<std::nullptr_t, Call, deliver>;

  struct Waiting {
    Napi::Promise::Deferred deferred;
    Hold hold;
  };

  Napi::Promise::Deferred take(Napi::Env env, uint64_t id);
  void report(const char* during, const Error& error);
  void shutDown();

  std::mutex mailboxMutex_;
  std::optional<Mailbox> mailbox_;
  std::unordered_map<uint64_t, Waiting> waiting_;
  uint64_t lastId_ = 0;
  int holds_ = 0;
  Napi::FunctionReference errorFactory_;
  Napi::FunctionReference errorListener_;
  Napi::FunctionReference guestListener_;
  Napi::FunctionReference fetchListener_;

 public:
  // Last, so that its threads end before anything that they use.
  Engine engine{[this](const char* during, const Error& error) { report(during, error); }};
};

// What JavaScript holds of a native object.
struct Handle {
  std::shared_ptr<Runtime> runtime;
  std::shared_ptr<const void> object;
  const std::type_info* type;
};

Napi::Value wrapErased(Napi::Env env, std::shared_ptr<const void> object, const std::type_info& type);
Handle& handleOf(const Napi::Value& value);

template <typename Object>
Napi::Value wrap(Napi::Env env, std::shared_ptr<Object> object) {
  return wrapErased(env, std::move(object), typeid(Object));
}

template <typename Object>
std::shared_ptr<Object> unwrap(const Napi::Value& value) {
  const Handle& handle = handleOf(value);
  if (*handle.type != typeid(Object)) throw Napi::TypeError::New(value.Env(), "Wrong kind of handle.");
  if (!handle.object) throw Error("CLOSED", "This object is closed. Use it before calling close().");
  return std::const_pointer_cast<Object>(std::static_pointer_cast<const Object>(handle.object));
}

// Hands the object's only reference to JavaScript, so that releasing the handle ends it.
template <typename Object>
Delivery deliverHandle(std::shared_ptr<Object> object) {
  return [object = std::move(object)](Napi::Env env) mutable { return wrap(env, std::move(object)); };
}

}  // namespace vmfork::binding
