#include <fcntl.h>

#include <array>

#include "binding/exports.hpp"
#include "os/spawn.hpp"

// Pipes are read here and not through net.Socket, which only Node can wrap around a descriptor.
namespace vmfork::binding {
namespace {

std::shared_ptr<Descriptor> takePipe(Descriptor& pipe) {
  check(::fcntl(pipe.get(), F_SETFL, O_NONBLOCK), "fcntl");
  return std::make_shared<Descriptor>(std::move(pipe));
}

Napi::Value spawn(const Arguments& arguments, Runtime& runtime) {
  return runtime.run(
      arguments.Env(), runtime.engine.starts, [&runtime, command = listOf(arguments[0], textOf)] {
        const auto child = std::make_shared<Child>(runtime.engine.processes, command);
        runtime.engine.serveCalls(child->process()->notifier());
        const std::array pipes{takePipe(child->input), takePipe(child->output), takePipe(child->errors)};
        const auto channel = child->channel ? takePipe(child->channel) : nullptr;
        return Delivery([child, pipes, channel](Napi::Env env) {
          Napi::Object object = Napi::Object::New(env);
          object.Set("handle", wrap(env, child));
          object.Set("pid", child->process()->pid());
          object.Set("input", wrap(env, pipes[0]));
          object.Set("output", wrap(env, pipes[1]));
          object.Set("errors", wrap(env, pipes[2]));
          if (channel) object.Set("channel", wrap(env, channel));
          return object;
        });
      });
}

Napi::Value childExited(const Arguments& arguments, Runtime& runtime) {
  const auto child = unwrap<Child>(arguments[0]);
  return runtime.promise(arguments.Env(), Runtime::Hold::Nothing, [&](Runtime::Reply reply) {
    runtime.engine.poller.watchOnce(child->process()->exitFd(), [child, reply] {
      reply.resolve([status = child->reap()](Napi::Env env) {
        Napi::Object object = Napi::Object::New(env);
        if (status.code) object.Set("code", *status.code);
        if (status.signal) object.Set("signal", *status.signal);
        return object;
      });
    });
  });
}

Napi::Value signalChild(const Arguments& arguments, Runtime&) {
  unwrap<Child>(arguments[0])->process()->kill(static_cast<int>(integerOf(arguments[1])));
  return {};
}

Napi::Value raiseShield(const Arguments& arguments, Runtime& runtime) {
  return wrap(arguments.Env(),
              runtime.engine.shields.around(unwrap<Child>(arguments[0])->process(), flagOf(arguments[1])));
}

Napi::Value keepOut(const Arguments& arguments, Runtime&) {
  unwrap<CpuShield>(arguments[0])->keepOut(unwrap<Child>(arguments[1])->process());
  return {};
}

Napi::Value whenReadable(const Arguments& arguments, Runtime& runtime) {
  const auto pipe = unwrap<Descriptor>(arguments[0]);
  return runtime.promise(arguments.Env(), Runtime::Hold::Nothing, [&](Runtime::Reply reply) {
    runtime.engine.poller.watchOnce(pipe->get(), [pipe, reply] { reply.resolve(); });
  });
}

Napi::Value readPipe(const Arguments& arguments, Runtime&) {
  std::array<char, 65536> bytes;
  const ssize_t count = ::read(unwrap<Descriptor>(arguments[0])->get(), bytes.data(), bytes.size());
  if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) return arguments.Env().Null();
  return Napi::Buffer<char>::Copy(arguments.Env(), bytes.data(), std::max<ssize_t>(count, 0));
}

Napi::Value writePipe(const Arguments& arguments, Runtime&) {
  const auto bytes = arguments[1].As<Napi::Uint8Array>();
  const ssize_t count = ::write(unwrap<Descriptor>(arguments[0])->get(), bytes.Data(), bytes.ByteLength());
  if (count < 0 && errno != EAGAIN && errno != EINTR) return arguments.Env().Null();
  return number(arguments.Env(), std::max<ssize_t>(count, 0));
}

Napi::Value lock(const Arguments& arguments, Runtime& runtime) {
  return runtime.run(
      arguments.Env(), runtime.engine.general, [path = textOf(arguments[0]), shared = flagOf(arguments[1])] {
        Descriptor held = tryLock(path, shared);
        return held ? deliverHandle(std::make_shared<Descriptor>(std::move(held))) : Delivery();
      });
}

Napi::Value cloneFile(const Arguments& arguments, Runtime& runtime) {
  auto work = [from = textOf(arguments[0]), to = textOf(arguments[1]),
               cancelled = unwrap<Cancelled>(arguments[2])] {
    const File source = File::openForReading(from);
    const File target = File::create(to);
    try {
      const std::optional<uint64_t> copied = source.cloneInto(target, *cancelled);
      return copied ? [bytes = *copied](Napi::Env env) { return number(env, bytes); } : Delivery();
    } catch (...) {
      ::unlink(to.c_str());
      throw;
    }
  };
  return runtime.run(arguments.Env(), runtime.engine.copies, std::move(work));
}

Napi::Value exactExtents(const Arguments& arguments, Runtime& runtime) {
  return runtime.run(arguments.Env(), runtime.engine.general, [directory = textOf(arguments[0])] {
    return Delivery(
        [exact = hasExactExtents(directory)](Napi::Env env) { return Napi::Boolean::New(env, exact); });
  });
}

}  // namespace

void exportSystem(Exports& exports) {
  exports.add("spawn", spawn);
  exports.add("childExited", childExited);
  exports.add("signalChild", signalChild);
  exports.add("raiseShield", raiseShield);
  exports.add("keepOut", keepOut);
  exports.add("whenReadable", whenReadable);
  exports.add("readPipe", readPipe);
  exports.add("writePipe", writePipe);
  exports.add("tryLock", lock);
  exports.add("cloneFile", cloneFile);
  exports.add("hasExactExtents", exactExtents);
}

}  // namespace vmfork::binding
