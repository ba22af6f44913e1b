#include "binding/exports.hpp"
#include "os/messages.hpp"
#include "os/mounts.hpp"
#include "pages/compaction.hpp"
#include "pages/disk-files.hpp"
#include "pages/image.hpp"

namespace vmfork::binding {
namespace {

int descriptorOf(const Napi::Value& value) {
  return *handleOf(value).type == typeid(Layer) ? unwrap<const Layer>(value)->file().fd()
                                                : unwrap<File>(value)->fd();
}

Napi::Value send(const Arguments& arguments, Runtime&) {
  const int socket = unwrap<Descriptor>(arguments[0])->get();
  return Napi::Boolean::New(arguments.Env(),
                            sendMessage(socket, textOf(arguments[1]), listOf(arguments[2], descriptorOf)));
}

Napi::Value receive(const Arguments& arguments, Runtime&) {
  const Napi::Env env = arguments.Env();
  std::optional<Message> message = receiveMessage(unwrap<Descriptor>(arguments[0])->get());
  if (!message) return {};
  Napi::Object object = Napi::Object::New(env);
  object.Set("text", message->text);
  if (!message->files.empty()) {
    object.Set("file", wrap(env, std::make_shared<File>(File::adopt(std::move(message->files[0])))));
  }
  return object;
}

Napi::Value openFile(const Arguments& arguments, Runtime& runtime) {
  auto work = [path = textOf(arguments[0]), isWritable = flagOf(arguments[1])] {
    return deliverHandle(
        std::make_shared<File>(isWritable ? File::openForWriting(path) : File::openForReading(path)));
  };
  return runtime.run(arguments.Env(), runtime.engine.general, std::move(work));
}

Napi::Value overlayFile(const Arguments& arguments, Runtime& runtime) {
  auto work = [&runtime, below = unwrap<Image>(arguments[0]), file = unwrap<File>(arguments[1]),
               directory = textOf(arguments[2])] {
    return deliverHandle(Image::capture(below, sourceOf(file, below->requireMap()),
                                        LayerTarget::unnamed(directory), runtime.engine.scheduler));
  };
  return runtime.run(arguments.Env(), runtime.engine.copies, std::move(work));
}

Napi::Value stackLayer(const Arguments& arguments, Runtime& runtime) {
  auto work = [&runtime, below = unwrap<Image>(arguments[0])->requireMap(),
               file = unwrap<File>(arguments[1])] {
    const LayerPtr layer = runtime.engine.layers.open(file);
    return deliverHandle(std::make_shared<Image>(below->with({&layer, 1})));
  };
  return runtime.run(arguments.Env(), runtime.engine.copies, std::move(work));
}

Napi::Value tidy(const Arguments& arguments, Runtime& runtime) {
  const ImagePtr image = unwrap<Image>(arguments[0]);
  return runtime.promise(arguments.Env(), Runtime::Hold::Process, [&](Runtime::Reply reply) {
    std::vector<LayerPtr> layers = unnamedWorthMerging(*image->requireMap());
    if (layers.empty()) return reply.resolve();
    Image::compact(image, std::move(layers), textOf(arguments[1]), runtime.engine.scheduler,
                   [reply](const auto& failure) { reply.settle(failure); });
  });
}

Napi::Value checksum(const Arguments& arguments, Runtime& runtime) {
  auto work = [path = textOf(arguments[0]), cancelled = unwrap<Cancelled>(arguments[1])] {
    return Delivery([sum = checksumFile(File::openForReading(path), *cancelled)](Napi::Env env) {
      return number(env, sum);
    });
  };
  return runtime.run(arguments.Env(), runtime.engine.bulk, std::move(work));
}

Napi::Value bind(const Arguments& arguments, Runtime& runtime) {
  auto work = [owner = static_cast<pid_t>(integerOf(arguments[0])), source = textOf(arguments[1]),
               receiver = static_cast<pid_t>(integerOf(arguments[2])), target = textOf(arguments[3])] {
    bindAcross(owner, source, receiver, target);
    return Delivery();
  };
  return runtime.run(arguments.Env(), runtime.engine.requests, std::move(work));
}

}  // namespace

void exportDisks(Exports& exports) {
  exports.add("sendMessage", send);
  exports.add("receiveMessage", receive);
  exports.add("openFile", openFile);
  exports.add("overlayFile", overlayFile);
  exports.add("stackLayer", stackLayer);
  exports.add("tidyImage", tidy);
  exports.add("checksumFile", checksum);
  exports.add("bindAcross", bind);
}

}  // namespace vmfork::binding
