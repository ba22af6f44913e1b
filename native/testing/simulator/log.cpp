#include "testing/simulator/log.hpp"

#include <fcntl.h>
#include <strings.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>

#include "testing/simulator/refusal.hpp"

namespace vmfork::simulator {
namespace {

std::string logId;
std::atomic<Level> logLevel = Level::Info;
std::atomic<int> logFd = STDOUT_FILENO;

}  // namespace

void setLogId(const std::string& id) {
  logId = id;
}

void setLogLevel(std::string name) {
  if (::strcasecmp(name.c_str(), "warning") == 0) name = "warn";
  uint8_t level = 0;
  for (const char* known : {"off", "error", "warn", "info", "debug", "trace"}) {
    if (::strcasecmp(name.c_str(), known) == 0) return logLevel.store(static_cast<Level>(level));
    ++level;
  }
  throw Refusal("Invalid log level: " + name);
}

void setLogFile(const std::string& path) {
  const int fd = ::open(path.c_str(), O_RDWR | O_CREAT | O_APPEND | O_NONBLOCK | O_CLOEXEC, 0666);
  if (fd < 0) throw Refusal("Failed to open target file: " + osError());
  logFd = fd;
}

void log(Level level, const std::string& message) {
  if (level <= logLevel) ::dprintf(logFd, "[%s:simulated] %s\n", logId.c_str(), message.c_str());
}

void exitWith(int code, const std::string& reason) {
  log(code == 0 ? Level::Info : Level::Error, reason);
  if (code != 0) ::dprintf(STDERR_FILENO, "Error (simulated): %s\n", reason.c_str());
  ::_exit(code);
}

}  // namespace vmfork::simulator
