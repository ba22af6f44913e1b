#include "agent/changes.hpp"

#include <sys/xattr.h>

#include <algorithm>
#include <array>
#include <set>

#include "agent/system.hpp"
#include "agent/wire.hpp"

namespace vmfork::agent {
namespace {

using Status = std::optional<struct stat>;

constexpr std::array<std::string_view, 9> kOwnPaths{
    "/dev",           "/proc",         "/sys",       "/.dockerenv",
    "/etc/mtab",      "/etc/hostname", "/etc/hosts", "/etc/resolv.conf",
    "/etc/machine-id"};

Status statusIfAny(const std::string& path) {
  struct stat status {};
  if (lstat(path.c_str(), &status) == 0) return status;
  if (errno == ENOENT || errno == ENOTDIR) return std::nullopt;
  throw systemError("stat", path);
}

bool isDirectory(const Status& status) {
  return status && S_ISDIR(status->st_mode);
}

// The top then does not list all that differs: the directory was made anew, or moved here.
bool hidesImage(const std::string& path) {
  const std::string top = "writes/upper" + path;
  return std::ranges::any_of(std::array{"trusted.overlay.opaque", "trusted.overlay.redirect"},
                             [&](const char* name) { return lgetxattr(top.c_str(), name, nullptr, 0) >= 0; });
}

void addNames(std::set<std::string>& names, const std::string& directory) {
  try {
    for (std::string& name : namesIn(directory)) names.insert(std::move(name));
  } catch (const Error& error) {
    if (error.errorNumber() != ENOENT && error.errorNumber() != ENOTDIR) throw;
  }
}

// A view is entered only through directories, since a link would lead out of it.
void visitBelow(const Change& parent, bool isWhole, const std::function<void(const Change&)>& visit) {
  const bool wasThere = isDirectory(parent.before);
  const bool isThere = isDirectory(parent.now);
  if (!wasThere && !isThere) return;
  isWhole = isWhole || !wasThere || !isThere || hidesImage(parent.path);
  std::set<std::string> names;
  if (!isWhole) addNames(names, "writes/upper" + parent.path);
  if (isWhole && wasThere) addNames(names, "before" + parent.path);
  if (isWhole && isThere) addNames(names, "now" + parent.path);
  for (const std::string& name : names) {
    const std::string path = joinPath(parent.path, name);
    if (std::ranges::count(kOwnPaths, path) > 0) continue;
    const Change change{path, wasThere ? statusIfAny("before" + path) : Status(),
                        isThere ? statusIfAny("now" + path) : Status(), !isThere};
    if (!change.before && !change.now) continue;
    visit(change);
    visitBelow(change, isWhole, visit);
  }
}

// A directory's times change with its entries, which are listed themselves.
std::string versionOf(const struct stat& status) {
  std::string version(S_ISDIR(status.st_mode) ? "d" : "f");
  const auto add = [&](auto... numbers) { (version.append(std::to_string(numbers)).append(" "), ...); };
  add(status.st_mode, status.st_uid, status.st_gid);
  if (!S_ISDIR(status.st_mode))
    add(status.st_ino, status.st_size, status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
  return version;
}

}  // namespace

void visitChanges(const std::function<void(const Change&)>& visit) {
  visitBelow({"/", statusIfAny("before"), statusIfAny("now")}, false, visit);
}

void listChanges(Outlet& outlet) {
  visitChanges([&](const Change& change) {
    Fields line;
    line.text("path", change.path);
    if (change.before) line.text("before", versionOf(*change.before));
    if (change.now) line.text("now", versionOf(*change.now));
    outlet.write(line.json() + "\n");
  });
}

}  // namespace vmfork::agent
