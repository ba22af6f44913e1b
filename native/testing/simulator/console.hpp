#pragma once

#include <atomic>
#include <functional>
#include <string>

#include "testing/simulator/event-loop.hpp"

namespace vmfork::simulator {

// The serial port: stdin and stdout, or else a file for output alone. One vCPU sends and receives.
class Console {
 public:
  Console(EventLoop& loop, const std::string& outputPath, std::function<void()> onInput);

  bool hasInput() const { return hasInput_; }
  size_t receive(char* bytes, size_t capacity);
  // Sends nothing, after a short wait, while the reader is behind.
  size_t send(const char* bytes, size_t count);

 private:
  Descriptor outputFile_;
  std::atomic<bool> hasInput_ = false;
};

}  // namespace vmfork::simulator
