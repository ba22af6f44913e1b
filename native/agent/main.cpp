// The guest's init and the host's agent in it. With --listen it is an ordinary process, for tests.
#include <sys/prctl.h>

#include <csignal>

#include "agent/boot.hpp"
#include "agent/container.hpp"
#include "agent/network.hpp"
#include "agent/self-test.hpp"
#include "agent/server.hpp"

namespace vmfork::agent {
namespace {

void runAsInit() {
  const BootArguments arguments = boot();
  setUpAsContainer();
  attempt(bringUpLoopback);
  OperatingSystem os("");
  attempt([&] { os.setHostname("sandbox"); });
  if (arguments.contains("vmfork.selftest")) {
    say("ready");
    return runSelfTest();
  }
  Server server(os, listenOnVsock());
  say("ready");
  server.run();
}

void runAsProcess(const std::string& socketPath, const std::string& root) {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  OperatingSystem os(root);
  Server server(os, listenOnPath(socketPath));
  say("ready");
  server.run();
  unlink(socketPath.c_str());
}

int run(const std::vector<std::string>& arguments) {
  const bool listens = !arguments.empty() && arguments[0] == "--listen";
  const bool isInit = getpid() == 1 && !listens;
  const bool hasRoot = arguments.size() == 4 && arguments[2] == "--root" && arguments[3].starts_with('/');
  if (!isInit && !(listens && hasRoot)) {
    say("is a guest's init. Elsewhere, run: vmfork-agent --listen <socket> --root <absolute directory>");
    return 2;
  }
  int status = 0;
  try {
    isInit ? runAsInit() : runAsProcess(arguments[1], arguments[3]);
  } catch (const std::exception& error) {
    say(std::string("failed: ") + error.what());
    status = 1;
  }
  if (isInit) endMachine();
  return status;
}

}  // namespace
}  // namespace vmfork::agent

int main(int argc, char** argv) {
  return vmfork::agent::run({argv + 1, argv + argc});
}
