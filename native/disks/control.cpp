#include "disks/control.hpp"

#include <iterator>
#include <sstream>

#include "pages/partial-layer.hpp"

namespace vmfork::disks {
namespace {

enum class Taken : uint64_t { Changed = 1, Incomplete = 2 };

PageMapPtr zeros(uint64_t size) {
  return std::make_shared<const PageMap>(pagesFor(size));
}

template <typename... Words>
void tell(int socket, const char* kind, const Words&... words) noexcept try {
  std::ostringstream text;
  text << kind;
  ((text << ' ' << words), ...);
  sendMessage(socket, text.str());
} catch (const std::exception&) {
  // Somebody would wait for this message for ever, and the library learns of an exit at once.
  ::_exit(1);
}

}  // namespace

void sendFailure(int socket, const char* kind, uint64_t id, const Error& error) noexcept {
  tell(socket, kind, id, error.code(), error.errorNumber(), error.what());
}

void Control::greet(int mount) const {
  sendMessage(socket_, "done 0 " + std::to_string(mount), std::array{flags_.file().fd()});
}

void Control::serve() {
  for (;;) {
    const auto message = std::make_shared<Message>(receiveMessage(socket_).value_or(Message{}));
    if (message->text.empty()) return;
    try {
      requests_.post([this, message] { answer(*message); });
    } catch (const std::system_error&) {
      answer(*message);
    }
  }
}

void Control::answer(Message& message) {
  std::istringstream words(message.text);
  std::string operation;
  uint64_t request = 0;
  words >> operation >> request;
  try {
    if (message.lacksFiles) throw systemError("receipt", "a layer", EMFILE);
    const std::vector<uint64_t> numbers(std::istream_iterator<uint64_t>(words), {});
    const auto [value, layer] = perform(operation, numbers, message);
    const std::vector<int> files = layer ? std::vector{layer->file().fd()} : std::vector<int>{};
    sendMessage(socket_, "done " + std::to_string(request) + ' ' + std::to_string(value), files);
  } catch (...) {
    sendFailure(socket_, "failed", request, currentError());
  }
}

std::vector<LayerPtr> Control::layersIn(Message& message, std::span<const uint64_t> partials) {
  size_t taken = 0;
  const auto nextFile = [&] {
    return std::make_shared<const File>(File::adopt(std::move(message.files.at(taken++))));
  };
  std::vector<LayerPtr> layers;
  for (const uint64_t id : partials) {
    const LayerPtr layer = layers_.open(nextFile());
    layers.push_back(
        id == 0 ? layer : std::make_shared<const Layer>(*layer, fetcherFor(id, nextFile(), layer->slots())));
  }
  return layers;
}

std::shared_ptr<LayerFetcher> Control::fetcherFor(uint64_t id, std::shared_ptr<const File> presence,
                                                  uint32_t slots) {
  auto request = [this, id](Slot first, uint32_t count, Outcome::Listener done) {
    const uint64_t fetch = ++lastFetch_;
    fetches_.add(fetch, std::make_shared<Outcome::Listener>(std::move(done)));
    tell(socket_, "fetch", id, fetch, first, count);
  };
  return std::make_shared<PresenceFetcher>(std::move(presence), slots, request,
                                           [this, id] { tell(socket_, "unused", id); });
}

Control::Answer Control::perform(const std::string& operation, const std::vector<uint64_t>& numbers,
                                 Message& message) {
  const uint64_t id = numbers.at(0);
  Answer answer;
  if (operation == "zeros") {
    stacks_.add(id, std::make_shared<Stack>(zeros(numbers.at(1))));
  } else if (operation == "settle") {
    const std::vector<LayerPtr> layers = layersIn(message, std::span(numbers).subspan(2));
    stacks_.get(id)->settle(stacks_.get(numbers.at(1))->map()->with(layers));
  } else if (operation == "fetched") {
    Outcome::Failure failure;
    if (numbers.at(1) == 0) failure = Error("REMOTE_FAILED", "A part of a drive could not be fetched.");
    if (const auto done = fetches_.remove(id)) (*done)(failure);
  } else if (operation == "finish") {
    answer.layer = stacks_.get(id)->finishTop();
    layers_.remember(answer.layer);
  } else if (operation == "release") {
    stacks_.remove(id);
  } else if (operation == "open") {
    Drive::Options options{numbers.at(2), stacks_.get(numbers.at(1)), directory_, {}, numbers.at(3) != 0};
    if (!message.files.empty()) options.mirror = File::adopt(std::move(message.files[0]));
    const auto drive = std::make_shared<Drive>(std::move(options), flags_);
    drives_.add(id, drive);
    answer.value = drive->flagOffset();
  } else if (operation == "take") {
    const auto drive = drives_.get(id);
    if (StackPtr stack = drive->take()) {
      stacks_.add(numbers.at(1), std::move(stack));
      answer.value |= static_cast<uint64_t>(Taken::Changed);
    }
    if (!drive->wasWhole()) answer.value |= static_cast<uint64_t>(Taken::Incomplete);
  } else if (operation == "mark") {
    drives_.get(id)->mark(numbers.at(1));
  } else if (operation == "discard") {
    std::vector<PageRange> ranges;
    for (size_t i = 2; i < numbers.size(); i += 2) {
      ranges.push_back({static_cast<PageNumber>(numbers[i]), static_cast<uint32_t>(numbers.at(i + 1))});
    }
    drives_.get(id)->discard(numbers.at(1), ranges);
  } else if (operation == "restart") {
    const auto drive = drives_.get(id);
    const auto below = std::make_shared<Stack>(zeros(drive->size()));
    answer.value = drive->restartIfBehind(below) ? 1 : 0;
    if (answer.value != 0) stacks_.add(numbers.at(1), below);
  } else if (operation == "close") {
    drives_.remove(id);
  } else {
    throw Error("UNSUPPORTED", "The disk server does not know the request " + operation + ".");
  }
  return answer;
}

}  // namespace vmfork::disks
