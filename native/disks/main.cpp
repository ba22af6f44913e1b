// Serves the writable drives of one host's VMs, as files of a FUSE mount. It is a process of its own because
// one that is killed while it waits for its own mount can never die. For the same reason it opens no file
// there.
//
//   vmfork-disks TOPS_DIRECTORY MOUNT_DIRECTORY (detached | attached) FUSERMOUNT
#include <fcntl.h>
#include <sys/resource.h>

#include <csignal>
#include <cstdio>

#include "disks/mount.hpp"
#include "disks/workers.hpp"
#include "launcher/report.hpp"

namespace {

using namespace vmfork;
using namespace vmfork::disks;
using launcher::kGateFd;

// Every layer and every top is a descriptor.
void raiseFileLimit() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

// It unwinds nothing, since the workers use all of it until the process ends.
[[noreturn]] void serve(char** argv) noexcept {
  std::optional<Control> control;
  Mount mount;
  std::optional<Workers> workers;
  try {
    control.emplace(kGateFd, argv[1]);
    mount = mountDetached(argv[2], argv[4]);
    if (std::string_view(argv[3]) == "attached") attachPrivately(mount, argv[2]);
    workers.emplace(mount.device.get(), *control);
    control->greet(mount.root.get());
    control->serve();
    ::_exit(0);
  } catch (const Error& error) {
    // The library hears the first while it waits for the greeting, and the second after that.
    sendFailure(kGateFd, "failed", 0, error);
    std::fputs(error.what(), stderr);
  } catch (const std::exception& error) {
    std::fputs(error.what(), stderr);
  }
  ::_exit(1);
}

}  // namespace

int main(int argc, char** argv) {
  char go = 0;
  if (argc != 5 || ::read(kGateFd, &go, 1) != 1 || ::write(kGateFd, &go, 1) != 1) return 126;
  ::fcntl(kGateFd, F_SETFD, FD_CLOEXEC);
  // A top that passes the limit on file sizes fails one write, and not every VM.
  ::signal(SIGXFSZ, SIG_IGN);
  raiseFileLimit();
  serve(argv);
}
