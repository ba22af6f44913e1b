#pragma once

#include "testing/probe/machine.hpp"

// The line protocol; lib/testing/channel.ts is its other end.
//
//   request  '@' tag letter numbers '\n'
//   reply    '=' tag ['!'] numbers '\n'
//
// A tag is three characters. Numbers are in base 36, separated by spaces, and an empty or missing one is
// zero. An '@' drops any unfinished request, such as one that a forked guest inherited.
namespace vmfork::probe {

constexpr size_t kTagLength = 3;
constexpr size_t kMaxArguments = 6;

struct Request {
  char tag[kTagLength];
  char letter;
  uint64_t arguments[kMaxArguments];
};

class Inbox {
 public:
  bool isEmpty() const { return next_ == count_; }
  void receive(Machine& machine);
  // Consumes input up to the end of a request, and tells whether request() now holds one.
  bool parse();
  const Request& request() const { return request_; }

 private:
  enum class Expecting : uint8_t { Marker, Tag, Letter, Numbers };

  bool accept(char letter);
  bool acceptInNumbers(char letter);

  char bytes_[64];
  size_t count_;
  size_t next_;
  Expecting expecting_;
  size_t field_;
  Request request_;
};

class Outbox {
 public:
  size_t unsent() const { return count_ - next_; }
  void send(Machine& machine, size_t count);

  void put(char letter);
  void putText(const char* text);
  void beginReply(const Request& request);
  void putNumber(uint64_t number);
  void endReply() { put('\n'); }

 private:
  char bytes_[576];  // holds the longest read
  size_t count_;
  size_t next_;
  bool needsSeparator_;
};

}  // namespace vmfork::probe
