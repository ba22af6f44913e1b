#include <fcntl.h>

#include "binding/exports.hpp"
#include "pages/image.hpp"
#include "pages/partial-layer.hpp"

namespace vmfork::binding {
namespace {

template <typename Element>
std::vector<Element> copyOf(const Napi::Value& value) {
  const auto array = value.As<Napi::TypedArray>();
  const auto* first = reinterpret_cast<const Element*>(
      static_cast<const std::byte*>(array.ArrayBuffer().Data()) + array.ByteOffset());
  return {first, first + array.ByteLength() / sizeof(Element)};
}

Delivery deliverBytes(std::vector<std::byte> bytes) {
  return [bytes = std::move(bytes)](Napi::Env env) {
    return Napi::Buffer<std::byte>::Copy(env, bytes.data(), bytes.size());
  };
}

Napi::Value openLayer(const Arguments& arguments, Runtime& runtime) {
  auto work = [&runtime, path = textOf(arguments[0]), isWritable = flagOf(arguments[1])]() -> Delivery {
    LayerPtr layer;
    if (isWritable) {
      // The cache might give one that was opened for reading.
      const auto file = std::make_shared<const File>(File::openForWriting(path));
      layer = std::make_shared<const Layer>(file, readIndex(*file, file->status().st_size));
    } else {
      layer = runtime.engine.layers.open(path, LayerCache::Accept::OwnLayer);
    }
    return [layer](Napi::Env env) { return describeLayer(env, layer); };
  };
  return runtime.run(arguments.Env(), runtime.engine.general, std::move(work));
}

Napi::Value renameLayer(const Arguments& arguments, Runtime& runtime) {
  auto work = [layer = unwrap<const Layer>(arguments[0]), id = copyOf<uint8_t>(arguments[1])]() -> Delivery {
    LayerIndex index = layer->index();
    std::copy_n(id.begin(), std::min(id.size(), index.id.size()), index.id.begin());
    Descriptor copy(check(::fcntl(layer->file().fd(), F_DUPFD_CLOEXEC, 0), "fcntl"));
    const auto file = std::make_shared<const File>(File::adopt(std::move(copy)));
    file->writeAt(bytesIn(layer->slots()), encodeIndex(index));
    return [renamed = std::make_shared<const Layer>(file, std::move(index))](Napi::Env env) {
      return describeLayer(env, renamed);
    };
  };
  return runtime.run(arguments.Env(), runtime.engine.general, std::move(work));
}

Napi::Value setFetchListener(const Arguments& arguments, Runtime& runtime) {
  runtime.setFetchListener(arguments[0].As<Napi::Function>());
  return {};
}

Napi::Value partialLayer(const Arguments& arguments, Runtime& runtime) {
  const LayerPtr layer = unwrap<const Layer>(arguments[0]);
  const uint64_t id = integerOf(arguments[2]);
  auto request = [&runtime, id](Slot first, uint32_t count, Outcome::Listener done) {
    runtime.post([&runtime, id, first, count, done = std::move(done)](Napi::Env env) {
      runtime.fetchListener().Call({number(env, id), wrap(env, std::make_shared<Outcome::Listener>(done)),
                                    number(env, first), number(env, count)});
    });
  };
  auto onUnused = [&runtime, id] {
    runtime.post([&runtime, id](Napi::Env env) { runtime.fetchListener().Call({number(env, id)}); });
  };
  auto fetcher =
      std::make_shared<PresenceFetcher>(unwrap<File>(arguments[1]), layer->slots(), request, onUnused);
  return wrap(arguments.Env(), std::make_shared<const Layer>(*layer, std::move(fetcher)));
}

// Waking a guest can wait for its locks.
Napi::Value finishFetch(const Arguments& arguments, Runtime& runtime) {
  Outcome::Failure failure;
  if (arguments[1].IsString()) failure = Error("REMOTE_FAILED", textOf(arguments[1]));
  const auto done = unwrap<Outcome::Listener>(arguments[0]);
  handleOf(arguments[0]).object.reset();
  return runtime.run(arguments.Env(), runtime.engine.general, [done, failure] {
    (*done)(failure);
    return Delivery();
  });
}

Napi::Value fetchSlots(const Arguments& arguments, Runtime& runtime) {
  const LayerPtr layer = unwrap<const Layer>(arguments[0]);
  const auto [first, count] = pagesOf(arguments);
  return runtime.promise(
      arguments.Env(), Runtime::Hold::Process, [&, first = first, count = count](Runtime::Reply reply) {
        if (layer->isHere(first, count)) return reply.resolve();
        layer->fetcher()->fetch(first, count, [reply, layer](const auto& failure) { reply.settle(failure); });
      });
}

Napi::Value presenceOf(const Arguments& arguments, Runtime&) {
  const LayerPtr layer = unwrap<const Layer>(arguments[0]);
  if (layer->isHere()) return {};
  const auto& presence = dynamic_cast<const PresenceFetcher&>(*layer->fetcher()).presence();
  return wrap(arguments.Env(), std::const_pointer_cast<File>(presence));
}

Napi::Value cloneLayer(const Arguments& arguments, Runtime&) {
  return wrap(arguments.Env(), unwrap<const Layer>(arguments[0]));
}

Napi::Value fill(const Arguments& arguments, Runtime& runtime) {
  auto work = [layer = unwrap<const Layer>(arguments[0]), slots = copyOf<Slot>(arguments[1]),
               pages = std::make_shared<const std::vector<std::byte>>(copyOf<std::byte>(arguments[2]))] {
    fillSlots(*layer, slots, *pages);
    return Delivery();
  };
  return runtime.run(arguments.Env(), runtime.engine.copies, std::move(work));
}

Napi::Value mark(const Arguments& arguments, Runtime& runtime) {
  auto work = [presence = unwrap<File>(arguments[0]), slots = copyOf<Slot>(arguments[1])] {
    markPresent(*presence, slots);
    return Delivery();
  };
  return runtime.run(arguments.Env(), runtime.engine.general, std::move(work));
}

Napi::Value imageOfLayers(const Arguments& arguments, Runtime& runtime) {
  auto work = [pages = integerOf(arguments[0]) / kPageBytes,
               layers = listOf(arguments[1], unwrap<const Layer>)] {
    return deliverHandle(std::make_shared<Image>(PageMap(pages).with(layers)));
  };
  return runtime.run(arguments.Env(), runtime.engine.general, std::move(work));
}

Napi::Value readLayerFile(const Arguments& arguments, Runtime& runtime) {
  auto work = [layer = unwrap<const Layer>(arguments[0]), offset = integerOf(arguments[1]),
               length = integerOf(arguments[2])] {
    std::vector<std::byte> bytes(length);
    if (!layer->file().readAt(offset, bytes)) throw systemError("read", layer->file().name(), EIO);
    return deliverBytes(std::move(bytes));
  };
  return runtime.run(arguments.Env(), runtime.engine.bulk, std::move(work));
}

Napi::Value readLayerSlots(const Arguments& arguments, Runtime& runtime) {
  auto work = [layer = unwrap<const Layer>(arguments[0]), slots = copyOf<Slot>(arguments[1])] {
    std::vector<std::byte> bytes(slots.size() * kPageBytes);
    for (size_t i = 0; i < slots.size(); ++i) layer->read(slots[i], 1, &bytes[i * kPageBytes]);
    return deliverBytes(std::move(bytes));
  };
  return runtime.run(arguments.Env(), runtime.engine.bulk, std::move(work));
}

}  // namespace

void exportPartialLayers(Exports& exports) {
  exports.add("openLayer", openLayer);
  exports.add("renameLayer", renameLayer);
  exports.add("setFetchListener", setFetchListener);
  exports.add("partialLayer", partialLayer);
  exports.add("finishFetch", finishFetch);
  exports.add("fetchSlots", fetchSlots);
  exports.add("presenceOf", presenceOf);
  exports.add("cloneLayer", cloneLayer);
  exports.add("fillSlots", fill);
  exports.add("markPresent", mark);
  exports.add("imageOfLayers", imageOfLayers);
  exports.add("readLayerFile", readLayerFile);
  exports.add("readLayerSlots", readLayerSlots);
}

}  // namespace vmfork::binding
