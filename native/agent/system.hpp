#pragma once

#include <sys/types.h>

#include <chrono>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "os/descriptor.hpp"
#include "os/error.hpp"

// Small conveniences that the whole agent uses.
namespace vmfork::agent {

using Clock = std::chrono::steady_clock;

// Writes a line to the console, or to standard error in a host process.
void say(const std::string& line);

// For a step whose failure must not stop commands from running.
template <typename Step>
void attempt(Step step) {
  try {
    step();
  } catch (const Error& error) {
    say(std::string("warning: ") + error.what());
  }
}

struct Pipe {
  Pipe();

  Descriptor reader;
  Descriptor writer;
};

Descriptor nonBlocking(Descriptor end);
Descriptor openFile(const std::string& path, int flags, mode_t mode = 0666);
std::optional<std::string> readText(const std::string& path);
// Reads once without blocking. The bytes last until the next call. Nothing means "not yet", and no bytes the
// end.
std::optional<std::string_view> readSome(int fd, size_t maxBytes, const std::string& name);
void writeAll(int fd, std::string_view bytes, const std::string& name);
// Replaces a symbolic link rather than following it: images point /etc/resolv.conf at files they lack.
void replaceText(const std::string& path, std::string_view text);
// For a file of /proc or /sys.
void writeSetting(const std::string& path, std::string_view value);

std::string joinPath(const std::string& directory, const std::string& name);
// Like mkdir -p. Returns whether the last component was made.
bool makeDirectories(const std::string& path);
void makeParentDirectories(const std::string& path);
// Sorted, and without "." and "..".
std::vector<std::string> namesIn(const std::string& directory);

std::vector<std::string> split(std::string_view text, char separator);
std::vector<std::string> wordsOf(std::string_view text);
// In lines such as "name 12", the number after a name, or 0.
int64_t numberIn(std::string_view lines, std::string_view name);

}  // namespace vmfork::agent
