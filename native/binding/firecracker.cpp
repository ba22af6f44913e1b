#include "binding/exports.hpp"
#include "firecracker/pause.hpp"
#include "os/unix-listener.hpp"

namespace vmfork::binding {
namespace {

Clock::duration durationOf(const Napi::Value& value) {
  return std::chrono::milliseconds(integerOf(value));
}

double millisecondsIn(Clock::duration duration) {
  return std::chrono::duration<double, std::milli>(duration).count();
}

Napi::Object describe(Napi::Env env, const ApiReply& reply) {
  Napi::Object object = Napi::Object::New(env);
  object.Set("status", reply.status);
  object.Set("body", reply.body);
  return object;
}

Napi::Object describe(Napi::Env env, const PauseResult::Disk& disk) {
  Napi::Object object = Napi::Object::New(env);
  if (disk.copiedBytes) object.Set("copiedBytes", number(env, *disk.copiedBytes));
  object.Set("ms", millisecondsIn(disk.time));
  return object;
}

// A Unix socket connects at once or not at all.
Napi::Value connectApi(const Arguments& arguments, Runtime& runtime) {
  return wrap(arguments.Env(),
              std::make_shared<ApiConnection>(connectTo(textOf(arguments[0])), runtime.engine.isStopping));
}

Napi::Value apiPeer(const Arguments& arguments, Runtime&) {
  return number(arguments.Env(), peerOf(unwrap<ApiConnection>(arguments[0])->fd()));
}

Napi::Value apiClosed(const Arguments& arguments, Runtime& runtime) {
  const auto api = unwrap<ApiConnection>(arguments[0]);
  return runtime.promise(arguments.Env(), Runtime::Hold::Nothing, [&](Runtime::Reply reply) {
    runtime.engine.poller.watchForClose(api->fd(), [api, reply] { reply.resolve(); });
  });
}

Napi::Value shutDownApi(const Arguments& arguments, Runtime&) {
  unwrap<ApiConnection>(arguments[0])->shutDown();
  return {};
}

Napi::Value exchange(const Arguments& arguments, Runtime& runtime) {
  auto work = [api = unwrap<ApiConnection>(arguments[0]), requests = listOf(arguments[1], textOf),
               timeout = durationOf(arguments[2]), undo = textOf(arguments[3])] {
    return Delivery([replies = api->exchange(requests, timeout, undo)](Napi::Env env) {
      return arrayOf(env, replies, [&](const ApiReply& reply) { return describe(env, reply); });
    });
  };
  return runtime.run(arguments.Env(), runtime.engine.requests, std::move(work));
}

PausePlan planOf(const Napi::Object& object) {
  const auto diskOf = [](const Napi::Value& value) {
    const auto disk = value.As<Napi::Object>();
    return PausePlan::Disk{textOf(disk.Get("from")), textOf(disk.Get("to"))};
  };
  PausePlan plan;
  plan.pause = textOf(object.Get("pause"));
  plan.snapshot = textOf(object.Get("snapshot"));
  plan.resume = textOf(object.Get("resume"));
  plan.refusalWords = listOf(object.Get("refusalWords"), textOf);
  plan.timeout = durationOf(object.Get("timeoutMs"));
  plan.snapshotTimeout = durationOf(object.Get("snapshotTimeoutMs"));
  plan.staysPaused = flagOf(object.Get("staysPaused"));
  plan.disks = listOf(object.Get("disks"), diskOf);
  plan.seals = listOf(object.Get("seals"), [](const Napi::Value& value) {
    const auto seal = value.As<Napi::Object>();
    return PausePlan::Seal{unwrap<File>(seal.Get("flags")), integerOf(seal.Get("offset"))};
  });
  if (const Napi::Value value = object.Get("freeze"); value.IsObject()) {
    const auto freeze = value.As<Napi::Object>();
    plan.guest = unwrap<Guest>(freeze.Get("guest"));
    plan.layerDirectory = textOf(freeze.Get("dir"));
    plan.waitsForDrain = flagOf(freeze.Get("waitsForDrain"));
  }
  return plan;
}

Napi::Value pause(const Arguments& arguments, Runtime& runtime) {
  auto work = [&runtime, api = unwrap<ApiConnection>(arguments[0]),
               plan = planOf(arguments[1].As<Napi::Object>()), cancelled = unwrap<Cancelled>(arguments[2])] {
    return Delivery([result = runPause(runtime.engine, *api, plan, *cancelled)](Napi::Env env) mutable {
      Napi::Object object = Napi::Object::New(env);
      if (result.refusal) {
        Napi::Object refusal = describe(env, result.refusal->reply);
        refusal.Set("request", result.refusal->request);
        object.Set("refusal", refusal);
      }
      if (result.image) object.Set("image", wrap(env, std::move(result.image)));
      object.Set("whyNotHeld", result.whyNotHeld);
      object.Set("disks", arrayOf(env, result.disks, [&](const auto& disk) { return describe(env, disk); }));
      object.Set("prepareMs", millisecondsIn(result.prepareTime));
      object.Set("pauseMs", millisecondsIn(result.pauseTime));
      return object;
    });
  };
  return runtime.run(arguments.Env(), runtime.engine.pauses, std::move(work));
}

}  // namespace

void exportFirecracker(Exports& exports) {
  exports.add("connectApi", connectApi);
  exports.add("apiPeer", apiPeer);
  exports.add("apiClosed", apiClosed);
  exports.add("shutDownApi", shutDownApi);
  exports.add("exchange", exchange);
  exports.add("pause", pause);
}

}  // namespace vmfork::binding
