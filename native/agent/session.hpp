#pragma once

#include <map>
#include <string>

#include "agent/commands.hpp"
#include "agent/handles.hpp"

namespace vmfork::agent {

// One client's requests, over any number of connections. Each runs once, and its reply is kept until the
// client is done with it. Every method appends the frames to send to `replies`.
class Session {
 public:
  Session(OperatingSystem& os, Commands& commands) : os_(os), commands_(commands) {}

  // Continues this session on a new connection, or replaces it. Returns false if the client is refused.
  bool greet(const Request& hello, std::string& replies);
  void receive(Request request, std::string& replies);
  void retryWaiting(std::string& replies);
  void watch(Waits& waits) const;

 private:
  struct Waiting {
    Request request;
    // Whether it was asked on the present connection, where alone a reply is expected.
    bool asked = true;
  };

  using Operation = Answer (*)(Session& session, Request& request, bool isFirstCall);

  // Their names are the capabilities that the greeting lists.
  static const std::map<std::string, Operation>& operations();

  void adopt(const Request& hello);
  Answer dispatch(Request& request, bool isFirstCall);
  // Returns whether the request is over.
  bool tryToAnswer(uint64_t id, Waiting& waiting, bool isFirstCall, std::string& replies);
  void forget(uint64_t id, std::string& replies);

  OperatingSystem& os_;
  Commands& commands_;
  Handles handles_;
  std::string name_;
  std::map<uint64_t, Waiting> waiting_;
  std::map<uint64_t, std::string> answered_;
};

}  // namespace vmfork::agent
