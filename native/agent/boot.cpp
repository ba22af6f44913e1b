#include "agent/boot.hpp"

#include <fcntl.h>
#include <sys/mount.h>
#include <sys/reboot.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <termios.h>

#include <algorithm>

#include "agent/system.hpp"

namespace vmfork::agent {
namespace {

constexpr unsigned long kPlain = MS_NOSUID | MS_NODEV;

// No path leads to these once the root is switched.
struct Hidden {
  Descriptor initrd;
  Descriptor disk;
};

Hidden& hidden() {
  static Hidden directories;
  return directories;
}

void mountAt(const std::string& target, const std::string& type, unsigned long flags,
             const std::string& options = "", const std::string& device = "") {
  makeDirectories(target);
  const std::string& source = device.empty() ? type : device;
  if (mount(source.c_str(), target.c_str(), type.c_str(), flags, options.c_str()) < 0) {
    throw systemError("mount", source + " on " + target);
  }
}

void bindAt(const std::string& target, const std::string& source) {
  mountAt(target, "none", MS_BIND, "", source);
}

BootArguments readBootArguments() {
  BootArguments arguments;
  const std::string line = split(readText("/proc/cmdline").value_or(""), '\n').front();
  for (const std::string& word : split(line, ' ')) {
    const size_t equals = word.find('=');
    arguments[word.substr(0, equals)] = equals == std::string::npos ? "" : word.substr(equals + 1);
  }
  return arguments;
}

std::string valueOf(const BootArguments& arguments, const std::string& name, const char* fallback = "") {
  const auto found = arguments.find(name);
  return found == arguments.end() ? fallback : found->second;
}

void loadModules() {
  if (access("/modules", F_OK) < 0) return;
  for (const std::string& name : namesIn("/modules")) {
    const std::string path = "/modules/" + name;
    attempt([&] {
      const Descriptor module = openFile(path, O_RDONLY);
      const bool loaded = syscall(SYS_finit_module, module.get(), "", 0) == 0;
      if (!loaded && errno != EEXIST && errno != ENODEV) throw systemError("finit_module", name);
    });
    // The initrd lives in the guest's memory.
    unlink(path.c_str());
  }
}

// Drivers find their devices in the background.
void waitForDevice(const std::string& path) {
  const auto deadline = Clock::now() + std::chrono::seconds(30);
  while (!Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC))) {
    if (Clock::now() > deadline) throw systemError("open", path);
    usleep(1000);
  }
}

// Mounts each "device[:options]" of a list, and returns the mount points, each after a colon.
std::string mountLayers(const std::string& list) {
  std::string targets;
  if (list.empty()) return targets;
  size_t count = 0;
  for (const std::string& layer : split(list, ',')) {
    const size_t colon = layer.find(':');
    const std::string device = layer.substr(0, colon);
    const std::string target = "/layers/" + std::to_string(++count);
    waitForDevice(device);
    mountAt(target, "ext4", MS_RDONLY, colon == std::string::npos ? "" : layer.substr(colon + 1), device);
    targets += ":" + target;
  }
  return targets;
}

// Files in memory cannot be reclaimed, and a kernel that they leave without any panics.
std::string memoryForFiles() {
  constexpr int64_t kReserveKiB = 24 << 10;
  const std::string memory = readText("/proc/meminfo").value_or("");
  const int64_t kib =
      std::min(numberIn(memory, "MemTotal:") / 4 * 3, numberIn(memory, "MemAvailable:") - kReserveKiB);
  return "size=" + std::to_string(std::max<int64_t>(kib, 1024)) + "k";
}

void mountRoot(const BootArguments& arguments) {
  const std::string root = valueOf(arguments, "vmfork.root");
  if (root.empty()) throw Error("INVALID_STATE", "The kernel's command line has no vmfork.root=.");
  waitForDevice(root);
  mountAt("/image", valueOf(arguments, "vmfork.rootfstype", "ext4"), MS_RDONLY,
          valueOf(arguments, "vmfork.rootflags"), root);
  const std::string layers = mountLayers(valueOf(arguments, "vmfork.layers"));
  const std::string lower = "/image" + layers;

  if (const std::string disk = valueOf(arguments, "vmfork.overlay"); disk.empty()) {
    mountAt("/writes", "tmpfs", MS_NOATIME, "mode=755," + memoryForFiles());
    // One budget holds for all files in memory.
    makeDirectories("/writes/shm");
    check(chmod("/writes/shm", 01777), "chmod", "/dev/shm");
    bindAt("/dev/shm", "/writes/shm");
  } else {
    waitForDevice(disk);
    // Zeroing the inode tables would fill a thin disk.
    mountAt("/writes", "ext4", MS_NOATIME, "noinit_itable", disk);
    hidden().disk = openFile("/writes", O_RDONLY | O_DIRECTORY);
    mountAt("/dev/shm", "tmpfs", kPlain, "mode=1777," + memoryForFiles());
  }
  makeDirectories("/writes/work");
  if (makeDirectories("/writes/upper")) {
    // The overlay's root shows the upper directory's owner and mode.
    struct stat status {};
    check(stat("/image", &status), "stat", "the root");
    check(chown("/writes/upper", status.st_uid, status.st_gid), "chown", "the root");
    check(chmod("/writes/upper", status.st_mode & 07777), "chmod", "the root");
  }
  // Without redirect_dir, a directory of the image could not be renamed. Without xino, the files of each
  // layer would seem to lie on a device of their own, and `du -x` would skip them.
  mountAt("/merged", "overlay", MS_NOATIME,
          "lowerdir=" + lower + ",upperdir=/writes/upper,workdir=/writes/work,redirect_dir=on,xino=auto");

  // The views of changes.hpp.
  bindAt("/now", "/merged");
  layers.empty() ? bindAt("/before", "/image")
                 : mountAt("/before", "overlay", MS_RDONLY, "lowerdir=" + lower);
  hidden().initrd = openFile("/", O_PATH);
}

void switchRoot() {
  check(chdir("/merged"), "chdir", "the root");
  for (const std::string path : {"/dev", "/proc", "/sys"}) {
    const std::string target = "/merged" + path;
    makeDirectories(target);
    check(mount(path.c_str(), target.c_str(), nullptr, MS_MOVE, nullptr), "mount", path.c_str());
  }
  check(mount(".", "/", nullptr, MS_MOVE, nullptr), "mount", "the root");
  check(chroot("."), "chroot", "the root");
  check(chdir("/"), "chdir", "the root");
}

void mountUsualFileSystems() {
  attempt([] { mountAt("/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC, "gid=5,mode=620,ptmxmode=666"); });
  attempt([] { mountAt("/dev/mqueue", "mqueue", kPlain | MS_NOEXEC); });
  // A mistyped `>/dev/nul` must not fill the memory.
  attempt([] { mountAt("/dev", "devtmpfs", MS_REMOUNT | MS_NOSUID, "size=4m"); });
  mountAt("/sys/fs/cgroup", "cgroup2", kPlain | MS_NOEXEC);
}

}  // namespace

BootArguments boot() {
  umask(022);
  mountAt("/dev", "devtmpfs", MS_NOSUID, "mode=755");
  mountAt("/proc", "proc", kPlain | MS_NOEXEC);
  mountAt("/sys", "sysfs", kPlain | MS_NOEXEC);
  BootArguments arguments = readBootArguments();
  loadModules();
  mountRoot(arguments);
  switchRoot();
  mountUsualFileSystems();
  return arguments;
}

int writableDisk() {
  return hidden().disk.get();
}

int firstRoot() {
  return hidden().initrd.get();
}

void endMachine() {
  sync();
  tcdrain(STDERR_FILENO);
  reboot(RB_AUTOBOOT);
  _exit(1);
}

}  // namespace vmfork::agent
