#include "binding/exports.hpp"
#include "pages/compaction.hpp"
#include "pages/image-files.hpp"

namespace vmfork::binding {

std::function<LayerTarget()> targetOf(const Napi::Value& value) {
  const auto object = value.As<Napi::Object>();
  if (object.Get("path").IsString()) {
    return [path = textOf(object.Get("path"))] { return LayerTarget::named(path); };
  }
  return [directory = textOf(object.Get("dir"))] { return LayerTarget::unnamed(directory); };
}

Napi::Object describeLayer(Napi::Env env, const LayerPtr& layer) {
  Napi::Object item = Napi::Object::New(env);
  item.Set("handle", wrap(env, layer));
  item.Set("id", layer->id());
  item.Set("fileBytes", number(env, layer->file().status().st_size));
  item.Set("storedBytes", number(env, bytesIn(layer->storedPages())));
  item.Set("slots", number(env, layer->slots()));
  return item;
}

namespace {

// Pairs of byte offset and length.
Delivery deliverRanges(std::vector<PageRange> ranges) {
  return [ranges = std::move(ranges)](Napi::Env env) {
    auto numbers = Napi::Float64Array::New(env, 2 * ranges.size());
    for (size_t i = 0; i < ranges.size(); ++i) {
      numbers[2 * i] = static_cast<double>(bytesIn(ranges[i].first));
      numbers[2 * i + 1] = static_cast<double>(bytesIn(ranges[i].count));
    }
    return numbers;
  };
}

Napi::Value open(const Arguments& arguments, Runtime& runtime) {
  return runtime.run(arguments.Env(), runtime.engine.general,
                     [&runtime, paths = listOf(arguments[0], textOf), ownOnly = flagOf(arguments[1])] {
                       return deliverHandle(openImage(runtime.engine.layers, paths, ownOnly));
                     });
}

Napi::Value zeros(const Arguments& arguments, Runtime&) {
  auto map = std::make_shared<const PageMap>(integerOf(arguments[0]) / kPageBytes);
  return wrap(arguments.Env(), std::make_shared<Image>(std::move(map)));
}

Napi::Value size(const Arguments& arguments, Runtime&) {
  return number(arguments.Env(), bytesIn(unwrap<Image>(arguments[0])->pages()));
}

Napi::Value settled(const Arguments& arguments, Runtime& runtime) {
  const ImagePtr image = unwrap<Image>(arguments[0]);
  return runtime.promise(arguments.Env(), Runtime::Hold::Process, [&](Runtime::Reply reply) {
    // The listener runs inside one of the image's own calls, and must not keep it alive.
    image->settled().listen([reply, raw = image.get()](const Outcome::Failure& failure) {
      if (failure) return reply.reject(*failure);
      reply.resolve([bytes = raw->writtenBytes()](Napi::Env env) { return number(env, bytes); });
    });
  });
}

// A drain that nobody needs is cancelled, so whoever only watches it must not keep its image.
using Drain = std::weak_ptr<Image>;

Napi::Value drainOf(const Arguments& arguments, Runtime&) {
  return wrap(arguments.Env(), std::make_shared<Drain>(unwrap<Image>(arguments[0])));
}

Napi::Value hurry(const Arguments& arguments, Runtime& runtime) {
  ImagePtr image = unwrap<Drain>(arguments[0])->lock();
  Scheduler& scheduler = runtime.engine.scheduler;
  Scheduler::Token haste = image ? image->hurry(scheduler) : scheduler.hurry({});
  runtime.engine.dispose(std::move(image));
  return wrap(arguments.Env(), std::move(haste));
}

Napi::Value hold(const Arguments& arguments, Runtime& runtime) {
  return runtime.run(arguments.Env(), runtime.engine.general,
                     [&runtime] { return deliverHandle(runtime.engine.scheduler.hold()); });
}

Napi::Value step(const Arguments& arguments, Runtime& runtime) {
  return runtime.run(arguments.Env(), runtime.engine.general, [&runtime] {
    runtime.engine.scheduler.stepEach();
    return Delivery();
  });
}

// JavaScript's memory could be freed under a native thread when a worker ends, so the bytes are copied there.
Napi::Value read(const Arguments& arguments, Runtime& runtime) {
  const uint64_t offset = integerOf(arguments[1]);
  const uint64_t length = integerOf(arguments[2]);
  return runtime.run(arguments.Env(), runtime.engine.general, [=, image = unwrap<Image>(arguments[0])] {
    const auto first = static_cast<PageNumber>(offset / kPageBytes);
    const auto end = static_cast<PageNumber>((offset + length + kPageBytes - 1) / kPageBytes);
    std::vector<std::byte> bytes(bytesIn(end - first));
    image->read(PageRange{first, end - first}.within({0, image->pages()}), {bytes.data(), first});
    return Delivery([=, bytes = std::move(bytes)](Napi::Env env) {
      return Napi::Buffer<std::byte>::Copy(env, bytes.data() + offset % kPageBytes, length);
    });
  });
}

Napi::Value newCancellation(const Arguments& arguments, Runtime&) {
  return wrap(arguments.Env(), std::make_shared<Cancelled>(false));
}

Napi::Value cancel(const Arguments& arguments, Runtime&) {
  *unwrap<Cancelled>(arguments[0]) = true;
  return {};
}

Napi::Value flatten(const Arguments& arguments, Runtime& runtime) {
  const auto work = [map = unwrap<Image>(arguments[0])->requireMap(), path = textOf(arguments[1]),
                     cancelled = unwrap<Cancelled>(arguments[2])] {
    if (struct stat status{}; ::lstat(path.c_str(), &status) == 0)
      throw systemError("creation", path, EEXIST);
    const File file = File::createUnnamed(directoryOf(path));
    file.resize(bytesIn(map->pages()));
    writeFlat(*map, {0, map->pages()}, file, *cancelled);
    file.publishAs(path, false);
    return Delivery();
  };
  return runtime.run(arguments.Env(), runtime.engine.bulk, work);
}

Napi::Value flatCopy(const Arguments& arguments, Runtime& runtime) {
  return runtime.run(arguments.Env(), runtime.engine.bulk,
                     [&runtime, pages = pagesOf(arguments), map = unwrap<Image>(arguments[0])->requireMap()] {
                       auto file = std::make_shared<File>(File::createInMemory("vmfork-view"));
                       file->resize(bytesIn(pages.end()));
                       writeFlat(*map, pages, *file, runtime.engine.isStopping);
                       return deliverHandle(std::move(file));
                     });
}

Napi::Value checkImage(const Arguments& arguments, Runtime& runtime) {
  auto work = [map = unwrap<Image>(arguments[0])->requireMap(), pages = pagesOf(arguments),
               cancelled = unwrap<Cancelled>(arguments[3])] {
    checkPages(*map, pages, *cancelled);
    return Delivery();
  };
  return runtime.run(arguments.Env(), runtime.engine.bulk, std::move(work));
}

Napi::Value diff(const Arguments& arguments, Runtime& runtime) {
  return runtime.run(
      arguments.Env(), runtime.engine.bulk,
      [a = unwrap<Image>(arguments[0])->requireMap(), b = unwrap<Image>(arguments[1])->requireMap(),
       cancelled = unwrap<Cancelled>(arguments[2])] {
        return deliverRanges(differences(*a, *b, *cancelled));
      });
}

Napi::Value overlay(const Arguments& arguments, Runtime& runtime) {
  auto source = sourceOf(unwrap<Image>(arguments[1])->requireMap(), flagOf(arguments[2]));
  return wrap(arguments.Env(), Image::capture(unwrap<Image>(arguments[0]), std::move(source),
                                              targetOf(arguments[3])(), runtime.engine.scheduler));
}

Napi::Value layers(const Arguments& arguments, Runtime&) {
  const Napi::Env env = arguments.Env();
  const PageMapPtr map = unwrap<Image>(arguments[0])->requireMap();
  return arrayOf(env, map->layers(), [&](const PageMap::Use& use) {
    Napi::Object item = describeLayer(env, use.layer);
    item.Set("visibleBytes", number(env, bytesIn(use.visiblePages)));
    item.Set("neededBytes", number(env, bytesIn(use.neededPages)));
    return item;
  });
}

Napi::Value chooseMerge(const Arguments& arguments, Runtime&) {
  const auto sizes = listOf(arguments[0], [](const Napi::Value& value) {
    const auto layer = value.As<Napi::Object>();
    return LayerSizes{integerOf(layer.Get("storedBytes")) / kPageBytes,
                      integerOf(layer.Get("neededBytes")) / kPageBytes};
  });
  return arrayOf(arguments.Env(), worthMerging(sizes),
                 [&](size_t index) { return number(arguments.Env(), index); });
}

Napi::Value compact(const Arguments& arguments, Runtime& runtime) {
  const ImagePtr image = unwrap<Image>(arguments[0]);
  return runtime.promise(arguments.Env(), Runtime::Hold::Process, [&](Runtime::Reply reply) {
    Image::compact(image, listOf(arguments[1], unwrap<const Layer>), textOf(arguments[2]),
                   runtime.engine.scheduler, [reply](const auto& failure) { reply.settle(failure); });
  });
}

Napi::Value saveLayer(const Arguments& arguments, Runtime& runtime) {
  const auto work = [&runtime, layer = unwrap<const Layer>(arguments[0]), path = textOf(arguments[1]),
                     durable = flagOf(arguments[2])] {
    if (!layer->isHere()) throw Error("INVALID_STATE", "This layer has not been fetched.");
    layer->file().publishAs(path, durable);
    if (!layer->id().empty()) runtime.engine.layers.remember(layer);
    return Delivery();
  };
  return runtime.run(arguments.Env(), runtime.engine.bulk, work);
}

Napi::Value findDamage(const Arguments& arguments, Runtime& runtime) {
  return runtime.run(arguments.Env(), runtime.engine.bulk, [layer = unwrap<const Layer>(arguments[0])] {
    return deliverRanges(layer->findDamage());
  });
}

}  // namespace

void exportImages(Exports& exports) {
  exports.add("openImage", open);
  exports.add("zeroImage", zeros);
  exports.add("imageSize", size);
  exports.add("imageSettled", settled);
  exports.add("drainOf", drainOf);
  exports.add("hurryDrain", hurry);
  exports.add("holdDrains", hold);
  exports.add("stepDrains", step);
  exports.add("readImage", read);
  exports.add("newCancellation", newCancellation);
  exports.add("cancel", cancel);
  exports.add("flattenImage", flatten);
  exports.add("flatCopy", flatCopy);
  exports.add("checkImage", checkImage);
  exports.add("diffImages", diff);
  exports.add("overlayImage", overlay);
  exports.add("imageLayers", layers);
  exports.add("worthMerging", chooseMerge);
  exports.add("compactImage", compact);
  exports.add("saveLayer", saveLayer);
  exports.add("findDamage", findDamage);
}

}  // namespace vmfork::binding
