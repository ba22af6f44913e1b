#include "agent/self-test.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/statfs.h>
#include <sys/wait.h>

#include <cstdlib>

#include "agent/system.hpp"

namespace vmfork::agent {
namespace {

void require(bool holds, const char* complaint) {
  if (!holds) throw Error("SYSTEM_ERROR", complaint);
}

std::string checkOverlay() {
  struct statfs root {};
  check(statfs("/", &root), "statfs", "/");
  require(root.f_type == OVERLAYFS_SUPER_MAGIC, "The root is not an overlay.");
  const char* path = "/.vmfork-selftest";
  replaceText(path, "written");
  require(readText(path) == "written", "A file lost what was written to it.");
  check(unlink(path), "unlink", path);
  return "ok";
}

std::string checkTerminal() {
  const Descriptor master = openFile("/dev/ptmx", O_RDWR);
  check(unlockpt(master.get()), "unlockpt");
  const char* name = ptsname(master.get());
  require(name != nullptr, "A terminal has no name.");
  openFile(name, O_RDWR);
  return "ok";
}

std::string checkShell() {
  if (access("/bin/sh", F_OK) < 0) return "skipped, since the image has no /bin/sh";
  const pid_t pid = check(fork(), "fork");
  if (pid == 0) {
    execl("/bin/sh", "sh", "-c", "exit $((6 * 7))", nullptr);
    _exit(127);
  }
  int status = 0;
  check(waitpid(pid, &status, 0), "waitpid");
  require(WIFEXITED(status) && WEXITSTATUS(status) == 42, "/bin/sh did not run.");
  return "ok";
}

bool report(const std::string& name, std::string (*test)()) {
  try {
    say("selftest " + name + ": " + test());
    return true;
  } catch (const Error& error) {
    say("selftest " + name + ": " + error.what());
    return false;
  }
}

}  // namespace

void runSelfTest() {
  bool passed = report("overlay", checkOverlay);
  passed &= report("terminal", checkTerminal);
  passed &= report("shell", checkShell);
  say(passed ? "selftest passed" : "selftest failed");
}

}  // namespace vmfork::agent
