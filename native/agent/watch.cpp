#include "agent/watch.hpp"

#include <poll.h>
#include <sys/inotify.h>
#include <sys/stat.h>

#include <array>
#include <cstring>
#include <map>

#include "agent/system.hpp"
#include "agent/wire.hpp"

namespace vmfork::agent {
namespace {

constexpr std::array<std::pair<uint32_t, const char*>, 5> kTypes{{
    {IN_CREATE | IN_MOVED_TO, "create"},
    {IN_MODIFY, "write"},
    {IN_DELETE, "remove"},
    {IN_MOVED_FROM, "rename"},
    {IN_ATTRIB, "chmod"},
}};
constexpr uint32_t kWatched =
    IN_CREATE | IN_MOVE | IN_MODIFY | IN_DELETE | IN_ATTRIB | IN_MOVE_SELF | IN_ONLYDIR;

class Watcher {
 public:
  Watcher(std::string root, bool isRecursive, Outlet& outlet)
      : root_(std::move(root)), isRecursive_(isRecursive), outlet_(outlet) {}

  void run() {
    add("", false);
    outlet_.write("{}\n");
    for (;;) {
      outlet_.flush();
      std::array<pollfd, 2> waits{{{events_.get(), POLLIN, 0}, {outlet_.descriptor(), 0, 0}}};
      check(retryInterrupted([&] { return poll(waits.data(), waits.size(), -1); }), "poll");
      if (waits[1].revents != 0) return;
      const std::string bytes(readSome(events_.get(), kMaxBodyBytes, root_).value_or(""));
      for (size_t at = 0; at < bytes.size();) {
        inotify_event event{};
        std::memcpy(&event, &bytes[at], sizeof event);
        at += sizeof event;
        handle(event.wd, event.mask, event.len == 0 ? "" : &bytes[at]);
        at += event.len;
      }
    }
  }

 private:
  // A `prefix` is relative to the root, and empty or ends in a slash.
  void add(const std::string& prefix, bool isNew) {
    const std::string path = joinPath(root_, prefix);
    try {
      prefixes_[check(inotify_add_watch(events_.get(), path.c_str(), kWatched), "watch", path.c_str())] =
          prefix;
      if (!isRecursive_) return;
      for (const std::string& name : namesIn(path)) {
        // What was made in a new directory before its watch began has no event.
        if (isNew) report(prefix + name, "create");
        struct stat status {};
        if (lstat((path + name).c_str(), &status) == 0 && S_ISDIR(status.st_mode))
          add(prefix + name + "/", isNew);
      }
    } catch (const Error& error) {
      const bool isGone = error.errorNumber() == ENOENT || error.errorNumber() == ENOTDIR;
      if (prefix.empty() || !isGone) throw;
    }
  }

  void forgetBelow(const std::string& prefix) {
    std::erase_if(prefixes_, [&](const auto& entry) {
      if (!entry.second.starts_with(prefix)) return false;
      inotify_rm_watch(events_.get(), entry.first);
      return true;
    });
  }

  void handle(int watch, uint32_t mask, const std::string& name) {
    if ((mask & IN_Q_OVERFLOW) != 0) {
      fail(
          Error("SYSTEM_ERROR", "events were lost, since they came faster than they were read. Watch less."));
    }
    const auto found = prefixes_.find(watch);
    if (found == prefixes_.end()) return;
    if (found->second.empty() && (mask & (IN_IGNORED | IN_MOVE_SELF)) != 0)
      fail(systemError("watch", root_, ENOENT));
    if ((mask & IN_IGNORED) != 0) prefixes_.erase(found);
    if (name.empty()) return;
    const std::string path = prefixes_.at(watch) + name;
    for (const auto& [bits, type] : kTypes) {
      if ((mask & bits) != 0) report(path, type);
    }
    if (!isRecursive_ || (mask & IN_ISDIR) == 0) return;
    if ((mask & IN_MOVED_FROM) != 0) forgetBelow(path + "/");
    if ((mask & (IN_CREATE | IN_MOVED_TO)) != 0) add(path + "/", true);
  }

  void report(const std::string& name, const char* type) {
    outlet_.write(Fields().text("name", name).text("type", type).json() + "\n");
  }

  [[noreturn]] void fail(const Error& error) {
    outlet_.flush();
    throw error;
  }

  std::string root_;
  bool isRecursive_;
  Outlet& outlet_;
  Descriptor events_{check(inotify_init1(IN_CLOEXEC), "inotify_init")};
  std::map<int, std::string> prefixes_;
};

}  // namespace

void watchDirectory(const std::string& path, bool isRecursive, Outlet& outlet) {
  Watcher(path, isRecursive, outlet).run();
}

}  // namespace vmfork::agent
