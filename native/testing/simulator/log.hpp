#pragma once

#include <cstdint>
#include <string>

// The process's log. As in Firecracker it goes to stdout until a file is named.
namespace vmfork::simulator {

constexpr int kExitFailure = 1;
constexpr int kExitBadConfiguration = 152;
constexpr int kExitBadArguments = 153;

enum class Level : uint8_t { Off, Error, Warn, Info, Debug, Trace };

// These three are for the main thread.
void setLogId(const std::string& id);
void setLogLevel(std::string name);
void setLogFile(const std::string& path);

void log(Level level, const std::string& message);

// Logs the reason and ends the process at once. A failure is also printed on stderr.
[[noreturn]] void exitWith(int code, const std::string& reason);

}  // namespace vmfork::simulator
