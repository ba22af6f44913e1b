// Stands in for Firecracker where there is no KVM. docs/testing.md says how far the likeness goes.
#include <sys/prctl.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <map>

#include "testing/simulator/api.hpp"
#include "testing/simulator/log.hpp"
#include "testing/simulator/snapshot.hpp"

namespace vmfork::simulator {
namespace {

using Flags = std::map<std::string, std::string>;

constexpr std::string_view kSwitches[] = {"--boot-timer", "--enable-pci",      "--no-seccomp",
                                          "--show-level", "--show-log-origin", "--snapshot-version",
                                          "--version"};
constexpr std::string_view kFlagsWithValue[] = {"--api-sock",
                                                "--describe-snapshot",
                                                "--http-api-max-payload-size",
                                                "--id",
                                                "--level",
                                                "--log-path",
                                                "--metrics-path",
                                                "--mmds-size-limit",
                                                "--module",
                                                "--parent-cpu-time-us",
                                                "--seccomp-filter",
                                                "--start-time-cpu-us",
                                                "--start-time-us"};

constexpr struct {
  int signal, exitCode;
} kFatalSignals[] = {{SIGSYS, 148},  {SIGBUS, 149}, {SIGSEGV, 150}, {SIGXFSZ, 151},
                     {SIGXCPU, 154}, {SIGHUP, 156}, {SIGILL, 157}};

Flags parseFlags(int argc, char** argv) {
  Flags flags{{"--api-sock", "/run/firecracker.socket"},
              {"--http-api-max-payload-size", "51200"},
              {"--id", "anonymous-instance"},
              {"--level", "Info"}};
  for (int next = 1; next < argc; ++next) {
    const std::string name = argv[next];
    if (std::ranges::count(kSwitches, name) == 1) {
      flags[name] = "";
    } else if (std::ranges::count(kFlagsWithValue, name) == 0) {
      throw std::invalid_argument("The argument '" + name + "' is unknown, or is not simulated.");
    } else if (++next == argc) {
      throw std::invalid_argument("The argument '" + name + "' requires a value, but none was supplied.");
    } else {
      flags[name] = argv[next];
    }
  }
  return flags;
}

std::string environment(const char* name, const char* fallback) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

template <typename Work>
auto orExit(int code, Work work) {
  try {
    return work();
  } catch (const std::exception& error) {
    exitWith(code, error.what());
  }
}

// Tells whether the flags asked for something to be printed.
bool printIfAsked(const Flags& flags, const Release& release) {
  if (flags.contains("--version")) {
    std::printf("Firecracker v%s\nsimulated by vmfork\n", release.text().c_str());
  } else if (flags.contains("--snapshot-version")) {
    std::printf("v%s\n", release.snapshotVersion().c_str());
  } else if (flags.contains("--describe-snapshot")) {
    std::printf("v%s\n", readVmState(flags.at("--describe-snapshot")).snapshotVersion.c_str());
  } else {
    return false;
  }
  return true;
}

void setUpLog(const Flags& flags) {
  const std::string& id = flags.at("--id");
  const auto isAllowed = [](unsigned char letter) { return letter == '-' || std::isalnum(letter); };
  if (id.empty() || id.size() > 64 || !std::ranges::all_of(id, isAllowed)) {
    std::fputs("Error (simulated): Invalid instance ID\n", stderr);
    std::abort();
  }
  setLogId(id);
  setLogLevel(flags.at("--level"));
  if (flags.contains("--log-path")) setLogFile(flags.at("--log-path"));
}

void handleSignals() {
  std::signal(SIGPIPE, SIG_IGN);
  for (const auto& fatal : kFatalSignals) {
    std::signal(fatal.signal, [](int signal) {
      for (const auto& known : kFatalSignals) {
        if (known.signal == signal) ::_exit(known.exitCode);
      }
    });
  }
}

int run(int argc, char** argv) {
  const Flags flags = orExit(kExitBadArguments, [&] { return parseFlags(argc, argv); });
  const Release release = orExit(kExitBadConfiguration,
                                 [] { return Release(environment("VMFORK_SIMULATOR_VERSION", "1.16.1")); });
  Faults faults =
      orExit(kExitBadConfiguration, [] { return Faults(environment("VMFORK_SIMULATOR_FAULTS", "")); });
  if (printIfAsked(flags, release)) return 0;
  orExit(kExitBadConfiguration, [&] { setUpLog(flags); });
  handleSignals();
  // Under Yama only an ancestor could otherwise read guest memory.
  ::prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
  log(Level::Info, "Running Firecracker v" + release.text());

  EventLoop loop;
  Vmm vmm(loop, release, faults);
  Api api(vmm, release, flags.at("--id"));
  const HttpServer server(loop, flags.at("--api-sock"), std::stoul(flags.at("--http-api-max-payload-size")),
                          [&](const Request& request) { return api.answer(request); });
  // Unwinding past here would free what the vCPUs are using.
  orExit(kExitFailure, [&] { loop.run(); });
  return kExitFailure;
}

}  // namespace
}  // namespace vmfork::simulator

int main(int argc, char** argv) {
  using namespace vmfork::simulator;
  return orExit(kExitFailure, [&] { return run(argc, argv); });
}
