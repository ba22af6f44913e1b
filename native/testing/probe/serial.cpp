#include "testing/probe/serial.hpp"

namespace vmfork::probe {
namespace {

constexpr uint64_t kBase = 36;

}  // namespace

void Inbox::receive(Machine& machine) {
  count_ = machine.receive(bytes_, sizeof bytes_);
  next_ = 0;
}

bool Inbox::parse() {
  while (!isEmpty()) {
    if (accept(bytes_[next_++])) return true;
  }
  return false;
}

bool Inbox::accept(char letter) {
  if (letter == '@') {
    request_ = {};
    field_ = 0;
    expecting_ = Expecting::Tag;
  } else if (expecting_ == Expecting::Numbers) {
    return acceptInNumbers(letter);
  } else if (letter == '\n') {
    expecting_ = Expecting::Marker;
  } else if (expecting_ == Expecting::Tag) {
    request_.tag[field_++] = letter;
    if (field_ == kTagLength) expecting_ = Expecting::Letter;
  } else if (expecting_ == Expecting::Letter) {
    request_.letter = letter;
    field_ = 0;
    expecting_ = Expecting::Numbers;
  }
  return false;
}

bool Inbox::acceptInNumbers(char letter) {
  uint64_t& number = request_.arguments[field_];
  if (letter >= '0' && letter <= '9') {
    number = number * kBase + (letter - '0');
  } else if (letter >= 'a' && letter <= 'z') {
    number = number * kBase + (letter - 'a' + 10);
  } else if (letter == ' ' && field_ + 1 < kMaxArguments) {
    ++field_;
  } else {
    expecting_ = Expecting::Marker;
  }
  return letter == '\n';
}

void Outbox::send(Machine& machine, size_t count) {
  next_ += machine.send(bytes_ + next_, count);
  if (next_ == count_) next_ = count_ = 0;
}

void Outbox::put(char letter) {
  if (count_ < sizeof bytes_) bytes_[count_++] = letter;
}

void Outbox::putText(const char* text) {
  while (*text != '\0') put(*text++);
}

void Outbox::beginReply(const Request& request) {
  put('=');
  for (const char letter : request.tag) put(letter);
  needsSeparator_ = false;
}

void Outbox::putNumber(uint64_t number) {
  if (needsSeparator_) put(' ');
  needsSeparator_ = true;
  char digits[13];
  size_t count = 0;
  for (; number > 0; number /= kBase)
    digits[count++] = "0123456789abcdefghijklmnopqrstuvwxyz"[number % kBase];
  while (count > 0) put(digits[--count]);
}

}  // namespace vmfork::probe
