#include "agent/session.hpp"

#include <set>

#include "agent/boot.hpp"
#include "agent/changes.hpp"
#include "agent/files.hpp"
#include "agent/free-space.hpp"
#include "agent/layer.hpp"

namespace vmfork::agent {

bool Session::greet(const Request& hello, std::string& replies) {
  try {
    adopt(hello);
    std::vector<std::string> capabilities{"create.metadata"};
    for (const auto& [name, operation] : operations()) capabilities.push_back(name);
    replies += encodeFrame(0, {Fields().texts("capabilities", capabilities)});
    return true;
  } catch (const std::exception&) {
    replies += encodeFrame(0, failureReply());
    return false;
  }
}

void Session::adopt(const Request& hello) {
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
  const auto found = operations().find(op);
  if (found != operations().end()) return found->second(*this, request, isFirstCall);
  throw Error("UNSUPPORTED_VERSION", "the agent has no operation " + op + ". Build the image again.");
}

const std::map<std::string, Session::Operation>& Session::operations() {
  static const std::map<std::string, Operation> kOperations{
      {"output", [](Session& s, Request& r, bool) -> Answer { return s.commands_.output(r); }},
      {"input", [](Session& s, Request& r, bool) -> Answer { return s.commands_.input(r); }},
      {"start", [](Session& s, Request& r, bool) -> Answer { return s.commands_.start(r); }},
      {"attach", [](Session& s, Request& r, bool) -> Answer { return s.commands_.attach(r); }},
      {"detach", [](Session& s, Request& r, bool) -> Answer { return s.commands_.detach(r); }},
      {"signal", [](Session& s, Request& r, bool) -> Answer { return s.commands_.signal(r); }},
      {"signalAll", [](Session& s, Request& r, bool) -> Answer { return s.commands_.signalAll(r); }},
      {"freeze", [](Session& s, Request&, bool) -> Answer { return s.commands_.freeze(); }},
      {"resize", [](Session& s, Request& r, bool) -> Answer { return s.commands_.resize(r); }},

      {"read", [](Session& s, Request& r, bool) -> Answer { return s.handles_.read(r); }},
      {"write", [](Session& s, Request& r, bool) -> Answer { return s.handles_.write(r); }},
      {"close", [](Session& s, Request& r, bool) -> Answer { return s.handles_.close(r); }},
      {"connect", [](Session& s, Request& r, bool) -> Answer { return s.handles_.connect(r); }},
      {"open",
       [](Session& s, Request& r, bool isFirstCall) -> Answer {
         if (isFirstCall) FileRequest(s.os_, r).openForReading(s.handles_);
         return s.handles_.read(r);
       }},
      {"create",
       [](Session& s, Request& r, bool isFirstCall) -> Answer {
         if (isFirstCall) FileRequest(s.os_, r).openForWriting(s.handles_);
         return s.handles_.write(r);
       }},
      {"listFiles",
       [](Session& s, Request& r, bool) -> Answer {
         s.handles_.addText(r, FileRequest(s.os_, r).list());
         return s.handles_.read(r);
       }},
      {"listCommands",
       [](Session& s, Request& r, bool) -> Answer {
         s.handles_.addText(r, s.commands_.list(r));
         return s.handles_.read(r);
       }},
      {"watch",
       [](Session& s, Request& r, bool isFirstCall) -> Answer {
         if (isFirstCall) FileRequest(s.os_, r).watch(s.handles_);
         return s.handles_.read(r);
       }},
      {"listChanges",
       [](Session& s, Request& r, bool isFirstCall) -> Answer {
         if (isFirstCall) s.handles_.addHelper(r, listChanges, s.os_.openViews().get());
         return s.handles_.read(r);
       }},
      {"layer",
       [](Session& s, Request& r, bool isFirstCall) -> Answer {
         if (isFirstCall) s.handles_.addHelper(r, writeLayer, s.os_.openViews().get());
         return s.handles_.read(r);
       }},
      {"info", [](Session& s, Request& r, bool) -> Answer { return FileRequest(s.os_, r).info(); }},
      {"makeDir",
       [](Session& s, Request& r, bool) -> Answer { return FileRequest(s.os_, r).makeDirectory(); }},
      {"rename", [](Session& s, Request& r, bool) -> Answer { return FileRequest(s.os_, r).rename(); }},
      {"remove", [](Session& s, Request& r, bool) -> Answer { return FileRequest(s.os_, r).remove(); }},

      {"afterFork", [](Session& s, Request& r, bool) -> Answer { return s.commands_.afterFork(r); }},
      {"setTime", [](Session& s, Request& r, bool) -> Answer { return s.os_.setTime(r); }},
      {"network", [](Session& s, Request& r, bool) -> Answer { return s.os_.configureNetwork(r); }},
      {"sync", [](Session& s, Request&, bool) -> Answer { return s.os_.flush(); }},
      {"freeMemory", [](Session&, Request& r, bool) -> Answer { return listFreeMemory(r); }},
      {"freeSpace", [](Session&, Request& r, bool) -> Answer { return listFreeSpace(writableDisk(), r); }},
      {"metrics", [](Session& s, Request&, bool) -> Answer { return s.os_.metrics(); }},
      {"ping", [](Session& s, Request& r, bool) -> Answer { return s.commands_.ping(r); }},
  };
  return kOperations;
}

}  // namespace vmfork::agent
