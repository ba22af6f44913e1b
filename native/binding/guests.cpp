#include "binding/exports.hpp"
#include "os/spawn.hpp"
#include "uffd/kernel-trial.hpp"
#include "uffd/server.hpp"
#include "uffd/view.hpp"

namespace vmfork::binding {
namespace {

GuestOptions guestOptionsOf(const Napi::Object& object) {
  const Napi::Value trail = object.Get("trail");
  const Napi::Value budget = object.Get("budget");
  return {.fillPages = static_cast<uint32_t>(integerOf(object.Get("fillPages"))),
          .tracksWrites = flagOf(object.Get("track")),
          .protectsAhead = flagOf(object.Get("protectAhead")),
          .trail = trail.IsUndefined() ? nullptr : unwrap<FaultTrail>(trail),
          .budget = budget.IsUndefined() ? nullptr : unwrap<SetAsideBudget>(budget),
          .whyNotShared = {}};
}

Napi::Value describe(Napi::Env env, const std::shared_ptr<Guest>& guest) {
  Napi::Object object = Napi::Object::New(env);
  object.Set("handle", wrap(env, guest));
  object.Set("pid", guest->pid());
  object.Set("whyUntracked", guest->whyUntracked());
  object.Set("isShared", guest->isShared());
  object.Set("whyNotShared", guest->whyNotShared());
  object.Set("whyUnguarded", guest->whyUnguarded());
  return object;
}

Napi::Value newTrail(const Arguments& arguments, Runtime&) {
  return wrap(arguments.Env(), std::make_shared<FaultTrail>());
}

Napi::Value newBudget(const Arguments& arguments, Runtime&) {
  return wrap(arguments.Env(), std::make_shared<SetAsideBudget>(integerOf(arguments[0])));
}

Napi::Value budgetUsage(const Arguments& arguments, Runtime&) {
  const Napi::Env env = arguments.Env();
  const SetAsideBudget::Usage usage = unwrap<SetAsideBudget>(arguments[0])->usage();
  Napi::Object object = Napi::Object::New(env);
  object.Set("setAsideBytes", number(env, usage.bytes));
  object.Set("peakSetAsideBytes", number(env, usage.peakBytes));
  object.Set("delayedWrites", number(env, usage.refusals));
  return object;
}

Napi::Value isGuestPressed(const Arguments& arguments, Runtime&) {
  return Napi::Boolean::New(arguments.Env(), unwrap<Guest>(arguments[0])->setAside().isPressed());
}

Napi::Value setGuestListener(const Arguments& arguments, Runtime& runtime) {
  runtime.setGuestListener(arguments[0].As<Napi::Function>());
  return {};
}

Napi::Value serve(const Arguments& arguments, Runtime& runtime) {
  const auto object = arguments[2].As<Napi::Object>();
  const Napi::Value sharer = object.Get("sharer");
  const Server::Options options{
      .owner = {static_cast<uid_t>(integerOf(object.Get("uid"))),
                static_cast<gid_t>(integerOf(object.Get("gid")))},
      .handshakeTimeout = std::chrono::milliseconds(integerOf(object.Get("handshakeTimeoutMs"))),
      .guest = guestOptionsOf(object),
      .sharer = sharer.IsUndefined() ? nullptr : unwrap<Child>(sharer)->process(),
      .siblings = static_cast<uint32_t>(integerOf(object.Get("siblings")))};
  const auto announce = [&runtime, serverId = integerOf(object.Get("serverId"))](
                            const std::shared_ptr<Guest>& guest, const Outcome::Failure& failure) {
    runtime.post([&runtime, serverId, guest, failure](Napi::Env env) {
      const Napi::Value arrival = failure ? runtime.toJavaScript(env, *failure) : describe(env, guest);
      runtime.guestListener().Call({number(env, serverId), arrival});
    });
  };
  // Making or removing a socket takes less time than a trip to another thread, and every child needs both.
  return wrap(arguments.Env(), Server::start(runtime.engine, unwrap<Image>(arguments[0]),
                                             textOf(arguments[1]), options, announce));
}

// It resolves behind the arrivals that are still on their way to JavaScript.
Napi::Value closeServer(const Arguments& arguments, Runtime& runtime) {
  const auto server = unwrap<Server>(arguments[0]);
  handleOf(arguments[0]).object.reset();
  return runtime.promise(arguments.Env(), Runtime::Hold::Process, [&](Runtime::Reply reply) {
    server->close();
    reply.resolve();
  });
}

Napi::Value guestClosed(const Arguments& arguments, Runtime& runtime) {
  const auto guest = unwrap<Guest>(arguments[0]);
  return runtime.promise(arguments.Env(), Runtime::Hold::Nothing, [&](Runtime::Reply reply) {
    guest->closed().listen([reply](const Outcome::Failure& failure) { reply.settle(failure); });
  });
}

Napi::Value closeGuest(const Arguments& arguments, Runtime&) {
  unwrap<Guest>(arguments[0])->close();
  return {};
}

Napi::Value abandonCaptures(const Arguments& arguments, Runtime&) {
  unwrap<Guest>(arguments[0])->abandonCaptures();
  return {};
}

Napi::Value sharedPagesOf(const Arguments& arguments, Runtime&) {
  const Napi::Env env = arguments.Env();
  const SharedPagesPtr pages = unwrap<Guest>(arguments[0])->sharedPages();
  if (!pages) return env.Undefined();
  Napi::Object object = Napi::Object::New(env);
  object.Set("id", number(env, pages->id()));
  object.Set("bytes", number(env, pages->heldBlocks() * kBlockBytes));
  return object;
}

Napi::Value isShared(const Arguments& arguments, Runtime&) {
  return Napi::Boolean::New(arguments.Env(), unwrap<Image>(arguments[0])->ancestry().isInUse());
}

Napi::Value tryEnding(const Arguments& arguments, Runtime& runtime) {
  return runtime.run(arguments.Env(), runtime.engine.requests, [guest = unwrap<Guest>(arguments[0])] {
    return Delivery([isHeld = guest->tryEnding()](Napi::Env env) { return Napi::Boolean::New(env, isHeld); });
  });
}

Napi::Value trySharing(const Arguments& arguments, Runtime& runtime) {
  return runtime.run(arguments.Env(), runtime.engine.general, [] {
    tryKernelSharing();
    return Delivery();
  });
}

Napi::Value guestCounters(const Arguments& arguments, Runtime&) {
  const Napi::Env env = arguments.Env();
  const auto guest = unwrap<Guest>(arguments[0]);
  const GuestCounters& counters = guest->counters();
  Napi::Object object = Napi::Object::New(env);
  const auto set = [&](const char* name, const Counter& counter, uint64_t unit) {
    object.Set(name, number(env, counter.get() * unit));
  };
  set("missingFaults", counters.missingFaults, 1);
  set("writeFaults", counters.writeFaults, 1);
  set("filledBytes", counters.filledPages, kPageBytes);
  set("sharedBytes", counters.mappedPages, kPageBytes);
  set("replayedBytes", counters.replayedPages, kPageBytes);
  set("discardedBytes", counters.discardedPages, kPageBytes);
  set("preservedBytes", counters.preservedPages, kPageBytes);
  set("dirtyBytes", counters.dirtyBlocks, kBlockBytes);
  set("writableBytes", counters.writableBlocks, kBlockBytes);
  set("captures", counters.captures, 1);

  Napi::Array histogram = Napi::Array::New(env);
  for (size_t bucket = 0; bucket < LatencyHistogram::kBuckets; ++bucket) {
    if (counters.latency.count(bucket) == 0) continue;
    Napi::Object entry = Napi::Object::New(env);
    entry.Set("upToUs", static_cast<double>(LatencyHistogram::upperBoundNanoseconds(bucket)) / 1000);
    entry.Set("count", number(env, counters.latency.count(bucket)));
    histogram.Set(histogram.Length(), entry);
  }
  object.Set("histogram", histogram);
  return object;
}

Napi::Value protectAhead(const Arguments& arguments, Runtime& runtime) {
  return runtime.run(arguments.Env(), runtime.engine.pauses, [guest = unwrap<Guest>(arguments[0])] {
    guest->protectAhead();
    return Delivery();
  });
}

Napi::Value startListing(const Arguments& arguments, Runtime& runtime) {
  return runtime.run(arguments.Env(), runtime.engine.pauses, [guest = unwrap<Guest>(arguments[0])] {
    guest->startListing();
    return Delivery();
  });
}

Napi::Value markFree(const Arguments& arguments, Runtime& runtime) {
  auto ranges = listOf(arguments[1], [](const Napi::Value& value) {
    const auto range = value.As<Napi::Object>();
    return PageRange{static_cast<PageNumber>(integerOf(range.Get("first"))),
                     static_cast<uint32_t>(integerOf(range.Get("count")))};
  });
  return runtime.run(arguments.Env(), runtime.engine.pauses,
                     [guest = unwrap<Guest>(arguments[0]), ranges = std::move(ranges)] {
                       guest->markFree(ranges);
                       return Delivery();
                     });
}

Napi::Value freeze(const Arguments& arguments, Runtime& runtime) {
  return runtime.run(arguments.Env(), runtime.engine.pauses,
                     [guest = unwrap<Guest>(arguments[0]), target = targetOf(arguments[1])] {
                       return deliverHandle(guest->freeze(target()));
                     });
}

// The buffer owns the view, so its memory is unmapped only when JavaScript can no longer reach it.
Napi::Value exposeView(Napi::Env env, Runtime& runtime, const std::shared_ptr<View>& view) {
  auto owner = std::make_unique<Handle>(Handle{runtime.shared_from_this(), view, &typeid(View)});
  const auto finalize = [](Napi::Env, void*, Handle* collected) {
    const std::unique_ptr<Handle> owned(collected);
    owned->runtime->engine.dispose(std::move(owned->object));
  };
  const auto buffer =
      Napi::ArrayBuffer::New(env, view->mapping().data(), view->mapping().size(), finalize, owner.get());
  std::ignore = owner.release();
  Napi::Object object = Napi::Object::New(env);
  object.Set("buffer", buffer);
  if (view->guest()) object.Set("guest", describe(env, view->guest()));
  return object;
}

Napi::Value mapLazily(const Arguments& arguments, Runtime& runtime) {
  return exposeView(arguments.Env(), runtime,
                    std::make_shared<View>(runtime.engine, unwrap<Image>(arguments[0]), pagesOf(arguments),
                                           guestOptionsOf(arguments[3].As<Napi::Object>())));
}

Napi::Value mapFile(const Arguments& arguments, Runtime& runtime) {
  return exposeView(arguments.Env(), runtime,
                    std::make_shared<View>(*unwrap<File>(arguments[0]), pagesOf(arguments)));
}

Napi::Value detach(const Arguments& arguments, Runtime&) {
  auto buffer = arguments[0].As<Napi::ArrayBuffer>();
  if (!buffer.IsDetached()) buffer.Detach();
  return {};
}

Napi::Value probeUserfault(const Arguments& arguments, Runtime&) {
  const Mapping page(kPageBytes);
  const bool protects = Userfault::create().watch({reinterpret_cast<Address>(page.data()), kPageBytes},
                                                  Userfault::Faults::Writes);
  return Napi::Boolean::New(arguments.Env(), protects);
}

}  // namespace

void exportGuests(Exports& exports) {
  exports.add("newTrail", newTrail);
  exports.add("newBudget", newBudget);
  exports.add("budgetUsage", budgetUsage);
  exports.add("isGuestPressed", isGuestPressed);
  exports.add("setGuestListener", setGuestListener);
  exports.add("serve", serve);
  exports.add("closeServer", closeServer);
  exports.add("guestClosed", guestClosed);
  exports.add("closeGuest", closeGuest);
  exports.add("abandonCaptures", abandonCaptures);
  exports.add("sharedPagesOf", sharedPagesOf);
  exports.add("isImageShared", isShared);
  exports.add("tryEnding", tryEnding);
  exports.add("tryKernelSharing", trySharing);
  exports.add("guestCounters", guestCounters);
  exports.add("protectAhead", protectAhead);
  exports.add("startListing", startListing);
  exports.add("markFree", markFree);
  exports.add("freeze", freeze);
  exports.add("mapLazily", mapLazily);
  exports.add("mapFile", mapFile);
  exports.add("detach", detach);
  exports.add("probeUserfault", probeUserfault);
}

}  // namespace vmfork::binding
