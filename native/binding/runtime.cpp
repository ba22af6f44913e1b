#include "binding/runtime.hpp"

namespace vmfork::binding {

void Runtime::install(Napi::Env env) {
  const auto runtime = std::make_shared<Runtime>();
  // Runtimes differ in which of these two they call first, and whether they call both.
  const auto finalize = [runtime](Napi::Env, void*, std::nullptr_t*) { runtime->shutDown(); };
  runtime->mailbox_ = Mailbox::New(env, "vmfork", 0, 1, nullptr, finalize, static_cast<void*>(nullptr));
  runtime->mailbox_->Unref(env);
  env.AddCleanupHook([runtime] { runtime->shutDown(); });
  env.SetInstanceData(new std::shared_ptr<Runtime>(runtime));
}

Runtime& Runtime::of(Napi::Env env) {
  return **env.GetInstanceData<std::shared_ptr<Runtime>>();
}

void Runtime::shutDown() {
  {
    const std::lock_guard lock(mailboxMutex_);
    if (!mailbox_) return;
    mailbox_.reset();
  }
  engine.stop();
  errorFactory_.Reset();
  errorListener_.Reset();
  guestListener_.Reset();
  fetchListener_.Reset();
}

void Runtime::post(Call call) noexcept {
  std::unique_ptr<Call> letter(new (std::nothrow) Call(std::move(call)));
  const std::lock_guard lock(mailboxMutex_);
  if (letter && mailbox_ && mailbox_->NonBlockingCall(letter.get()) == napi_ok)
    std::ignore = letter.release();
}

void Runtime::deliver(Napi::Env env, Napi::Function, std::nullptr_t*, Call* call) {
  const std::unique_ptr<Call> owned(call);
  if (env == nullptr) return;
  try {
    (*owned)(env);
  } catch (const Napi::Error&) {  // NOLINT(bugprone-empty-catch): only a worker that is ending refuses calls
  }
}

Napi::Value Runtime::promise(Napi::Env env, Hold hold, const std::function<void(Reply)>& start) {
  const auto deferred = Napi::Promise::Deferred::New(env);
  Reply reply;
  reply.runtime_ = this;
  reply.id_ = ++lastId_;
  waiting_.emplace(reply.id_, Waiting{deferred, hold});
  if (hold == Hold::Process) holdProcess(env, 1);
  try {
    start(reply);
  } catch (...) {
    reply.reject(currentError());
  }
  return deferred.Promise();
}

Napi::Value Runtime::run(Napi::Env env, TaskPool& pool, std::function<Delivery()> work) {
  return promise(env, Hold::Process, [&](Reply reply) {
    pool.post([reply, work = std::move(work)]() mutable {
      try {
        // What the work holds is let go before JavaScript hears of it.
        Delivery delivery = std::exchange(work, nullptr)();
        reply.resolve(std::move(delivery));
      } catch (...) {
        reply.reject(currentError());
      }
    });
  });
}

Napi::Promise::Deferred Runtime::take(Napi::Env env, uint64_t id) {
  const Waiting waiting = waiting_.extract(id).mapped();
  if (waiting.hold == Hold::Process) holdProcess(env, -1);
  return waiting.deferred;
}

void Runtime::Reply::resolve(Delivery delivery) const noexcept {
  runtime_->post([runtime = runtime_, id = id_, delivery = std::move(delivery)](Napi::Env env) {
    const Napi::Promise::Deferred deferred = runtime->take(env, id);
    try {
      deferred.Resolve(delivery ? delivery(env) : env.Undefined());
    } catch (const Napi::Error& error) {
      deferred.Reject(error.Value());
    }
  });
}

void Runtime::Reply::reject(const Error& error) const noexcept {
  runtime_->post([runtime = runtime_, id = id_, error](Napi::Env env) {
    runtime->take(env, id).Reject(runtime->toJavaScript(env, error));
  });
}

void Runtime::holdProcess(Napi::Env env, int change) {
  const bool held = holds_ > 0;
  holds_ += change;
  if (held == (holds_ > 0) || !mailbox_) return;
  held ? mailbox_->Unref(env) : mailbox_->Ref(env);
}

void Runtime::setErrorHandlers(Napi::Function factory, Napi::Function listener) {
  errorFactory_ = Napi::Persistent(factory);
  errorListener_ = Napi::Persistent(listener);
}

void Runtime::report(const char* during, const Error& error) {
  post([this, during, error](Napi::Env env) {
    if (!errorListener_.IsEmpty())
      errorListener_.Call({Napi::String::New(env, during), toJavaScript(env, error)});
  });
}

Napi::Value Runtime::toJavaScript(Napi::Env env, const Error& error) const {
  if (errorFactory_.IsEmpty()) return Napi::Error::New(env, error.what()).Value();
  return errorFactory_.Call({Napi::String::New(env, error.code()), Napi::String::New(env, error.what()),
                             Napi::String::New(env, error.syscall()),
                             Napi::Number::New(env, error.errorNumber())});
}

Napi::Value wrapErased(Napi::Env env, std::shared_ptr<const void> object, const std::type_info& type) {
  // A worker that is ending refuses to make the value, and then no finalizer would free this.
  auto handle =
      std::make_unique<Handle>(Handle{Runtime::of(env).shared_from_this(), std::move(object), &type});
  const auto value = Napi::External<Handle>::New(env, handle.get(), [](Napi::Env, Handle* collected) {
    const std::unique_ptr<Handle> owned(collected);
    if (owned->object) owned->runtime->engine.dispose(std::move(owned->object));
  });
  std::ignore = handle.release();
  return value;
}

Handle& handleOf(const Napi::Value& value) {
  return *value.As<Napi::External<Handle>>().Data();
}

}  // namespace vmfork::binding
