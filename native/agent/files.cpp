#include "agent/files.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>

#include "agent/metadata.hpp"
#include "agent/overwrite.hpp"
#include "agent/system.hpp"
#include "agent/trees.hpp"
#include "agent/watch.hpp"

namespace vmfork::agent {
namespace {

// Waiting for the other end of a FIFO would stop the whole agent.
Descriptor openRegular(const std::string& path, int flags) {
  struct stat status {};
  if (stat(path.c_str(), &status) == 0 && !S_ISREG(status.st_mode)) {
    if (S_ISDIR(status.st_mode)) throw systemError("open", path, EISDIR);
    throw Error("INVALID_FILE", path + " is not a regular file. Use a command for pipes and devices.");
  }
  return openFile(path, flags | O_NONBLOCK);
}

Fields describe(const std::string& path, const struct stat& status, const Accounts& accounts) {
  Fields fields;
  struct stat target = status;
  if (S_ISLNK(status.st_mode)) {
    fields.text("target", linkTarget(path));
    if (stat(path.c_str(), &target) < 0) target = status;
  }
  fields.text("path", path).flag("directory", S_ISDIR(target.st_mode));
  fields.number("size", status.st_size).number("mode", status.st_mode & 07777);
  fields.text("owner", accounts.userName(status.st_uid)).text("group", accounts.groupName(status.st_gid));
  Fields metadata;
  for (const auto& [key, value] : metadataOf(path)) metadata.text(key, value);
  fields.object("metadata", metadata);
  // Any time can be set on a file, but not any time fits a JavaScript Date.
  constexpr int64_t kMaxSeconds = 8'000'000'000'000;
  const int64_t seconds = std::clamp<int64_t>(status.st_mtim.tv_sec, -kMaxSeconds, kMaxSeconds);
  return fields.number("modifiedMs", seconds * 1000 + status.st_mtim.tv_nsec / 1'000'000);
}

struct Listing {
  const Accounts& accounts;
  uint64_t maxBytes;
  std::string lines{};

  // It stops just past the limit, which the host then reports.
  void add(const std::string& directory, uint64_t depth) {
    for (const std::string& name : namesIn(directory)) {
      if (lines.size() > maxBytes) return;
      try {
        const std::string path = joinPath(directory, name);
        const struct stat status = statusOf(path);
        lines.append(describe(path, status, accounts).json()).append("\n");
        if (depth > 1 && S_ISDIR(status.st_mode)) add(path, depth - 1);
      } catch (const Error& error) {
        const bool vanishedMeanwhile = error.errorNumber() == ENOENT;
        if (!vanishedMeanwhile) throw;
      }
    }
  }
};

}  // namespace

FileRequest::FileRequest(const OperatingSystem& os, const Request& request)
    : os_(os),
      request_(request),
      account_(os.accountFor(request)),
      path_(os.resolve(request.text("path"), account_)),
      accounts_(os.accounts()),
      acting_(account_,
              request.has("user") && !request.flag("onlyOwns") ? Rights::OfAccount : Rights::OfAgent) {}

void FileRequest::openForReading(Handles& handles) const {
  handles.addFile(request_, openRegular(path_, O_RDONLY), path_);
}

void FileRequest::openForWriting(Handles& handles) const {
  makeParentDirectories(path_);
  if (access(path_.c_str(), F_OK) == 0) {
    Descriptor file = openRegular(path_, O_WRONLY);
    // What one request holds needs no room on the disk.
    Descriptor spool =
        request_.flag("end") ? Descriptor(memfd_create("write", MFD_CLOEXEC)) : openSpoolBeside(path_);
    if (spool) return handles.addSpooledFile(request_, std::move(spool), std::move(file), path_);
  }
  handles.addFile(request_, openRegular(path_, O_WRONLY | O_CREAT | O_TRUNC), path_);
}

void FileRequest::watch(Handles& handles) const {
  const bool isRecursive = request_.flag("recursive");
  handles.addHelper(request_, [&](Outlet& outlet) { watchDirectory(path_, isRecursive, outlet); });
}

std::string FileRequest::list() const {
  Listing listing{accounts_, request_.number("maxBytes")};
  listing.add(path_, request_.number("depth"));
  return std::move(listing.lines);
}

Reply FileRequest::info() const {
  return {describe(path_, statusOf(path_), accounts_)};
}

Reply FileRequest::makeDirectory() const {
  return {Fields().flag("made", makeDirectories(path_))};
}

Reply FileRequest::rename() const {
  const std::string to = os_.resolve(request_.text("to"), account_);
  // A missing source must not leave new directories behind.
  statusOf(path_);
  makeParentDirectories(to);
  moveTree(path_, to);
  return {describe(to, statusOf(to), accounts_)};
}

Reply FileRequest::remove() const {
  if (path_ == "/") throw Error("INVALID_FILE", "the root directory cannot be removed. Name a path in it.");
  removeTree(path_);
  return {};
}

}  // namespace vmfork::agent
