#include "agent/session.hpp"

#include <set>

#include "agent/files.hpp"

namespace vmfork::agent {

bool Session::greet(const Request& hello, std::string& replies) {
  try {
    adopt(hello);
    replies += encodeFrame(0, {});
    return true;
  } catch (const std::exception&) {
    replies += encodeFrame(0, failureReply());
    return false;
  }
}

void Session::adopt(const Request& hello) {
  if (hello.number("version") != kProtocolVersion) {
    throw Error("UNSUPPORTED_VERSION", "the agent is from another version of vmfork. Build the image again.");
  }
  const std::string name = hello.text("session");
  const std::vector<uint64_t> ids = hello.numbers("pending");
  const std::set<uint64_t> pending(ids.begin(), ids.end());
  if (name != name_) {
    // Its requests may have run already, and their replies are gone.
    if (hello.flag("resume")) throw Error("INVALID_STATE", "another client has taken over the agent.");
    commands_.beginSession(hello);
    handles_.closeAll();
    waiting_.clear();
    answered_.clear();
    name_ = name;
  }
  const auto isOver = [&](const auto& entry) { return !pending.contains(entry.first); };
  std::erase_if(waiting_, isOver);
  std::erase_if(answered_, isOver);
  for (auto& [id, waiting] : waiting_) waiting.asked = false;
}

void Session::receive(Request request, std::string& replies) {
  const uint64_t id = request.number("id");
  for (const uint64_t done : request.numbers("done")) forget(done, replies);
  if (const auto answered = answered_.find(id); answered != answered_.end()) {
    replies += answered->second;
  } else if (const auto known = waiting_.find(id); known != waiting_.end()) {
    known->second.asked = true;
  } else if (Waiting fresh{std::move(request)}; !tryToAnswer(id, fresh, true, replies)) {
    waiting_.emplace(id, std::move(fresh));
  }
}

void Session::forget(uint64_t id, std::string& replies) {
  answered_.erase(id);
  // The client gave up on it, but counts on one reply to everything that it sent.
  if (const auto node = waiting_.extract(id); node && node.mapped().asked) replies += encodeFrame(id, {});
}

void Session::retryWaiting(std::string& replies) {
  for (auto entry = waiting_.begin(); entry != waiting_.end();) {
    const bool isOver = tryToAnswer(entry->first, entry->second, false, replies);
    entry = isOver ? waiting_.erase(entry) : std::next(entry);
  }
}

bool Session::tryToAnswer(uint64_t id, Waiting& waiting, bool isFirstCall, std::string& replies) {
  Answer answer;
  try {
    answer = dispatch(waiting.request, isFirstCall);
  } catch (const std::exception&) {
    answer = failureReply();
  }
  if (!answer) return false;
  const std::string& frame = answered_[id] = encodeFrame(id, std::move(*answer));
  if (waiting.asked) replies += frame;
  return true;
}

void Session::watch(Waits& waits) const {
  for (const auto& [id, waiting] : waiting_) {
    waits.add(waiting.request.waitsFor.fd, waiting.request.waitsFor.events);
  }
}

Answer Session::dispatch(Request& request, bool isFirstCall) {
  const std::string op = request.text("op");
  const auto file = [&] { return FileRequest(guest_, request); };

  if (op == "output") return commands_.output(request);
  if (op == "input") return commands_.input(request);
  if (op == "start") return commands_.start(request);
  if (op == "attach") return commands_.attach(request);
  if (op == "detach") return commands_.detach(request);
  if (op == "signal") return commands_.signal(request);
  if (op == "resize") return commands_.resize(request);

  if (op == "read") return handles_.read(request);
  if (op == "write") return handles_.write(request);
  if (op == "close") return handles_.close(request);
  if (op == "connect") return handles_.connect(request);
  if (op == "open") {
    if (isFirstCall) file().openForReading(handles_);
    return handles_.read(request);
  }
  if (op == "create") {
    if (isFirstCall) file().openForWriting(handles_);
    return handles_.write(request);
  }
  if (op == "listFiles" || op == "listCommands") {
    handles_.addText(request, op == "listFiles" ? file().list() : commands_.list(request));
    return handles_.read(request);
  }
  if (op == "info") return file().info();
  if (op == "makeDir") return file().makeDirectory();
  if (op == "rename") return file().rename();
  if (op == "remove") return file().remove();

  if (op == "afterFork") return commands_.afterFork(request);
  if (op == "setTime") return guest_.setTime(request);
  if (op == "network") return guest_.configureNetwork(request);
  if (op == "sync") return guest_.flush();
  if (op == "ping") return Reply{};
  throw Error("UNSUPPORTED_VERSION", "the agent has no operation " + op + ". Build the image again.");
}

}  // namespace vmfork::agent
