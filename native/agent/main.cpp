#include <sys/wait.h>

#include "agent/boot.hpp"
#include "agent/network.hpp"
#include "agent/self-test.hpp"
#include "agent/system.hpp"

int main() {
  using namespace vmfork::agent;
  if (getpid() != 1) return 2;
  try {
    const BootArguments arguments = boot();
    bringUpLoopback();
    say("ready");
    if (arguments.contains("vmfork.selftest")) {
      runSelfTest();
      endMachine();
    }
    while (true) {
      if (wait(nullptr) < 0) sleep(1);
    }
  } catch (const std::exception& error) {
    say(std::string("failed: ") + error.what());
  }
  endMachine();
}
