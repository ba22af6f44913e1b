#include "agent/metadata.hpp"

#include <linux/limits.h>
#include <sys/xattr.h>

#include <algorithm>

#include "agent/system.hpp"

namespace vmfork::agent {
namespace {

constexpr std::string_view kPrefix = "user.e2b.";
// JSON may take six bytes for each, and a reply's header has 128 KiB.
constexpr size_t kMaxShownBytes = size_t{8} << 10;

// `list` and `get` are listxattr and getxattr, of a path or of a descriptor. The names keep their prefix.
template <typename List, typename Get, typename File>
Variables attributesOf(List list, Get get, File file) {
  static std::string buffer(XATTR_LIST_MAX, '\0');
  const ssize_t length = std::max<ssize_t>(list(file, buffer.data(), buffer.size()), 0);
  Variables attributes;
  for (const std::string& name : split(std::string_view(buffer).substr(0, length), '\0')) {
    const ssize_t size =
        name.starts_with(kPrefix) ? get(file, name.c_str(), buffer.data(), buffer.size()) : -1;
    if (size >= 0) attributes[name] = buffer.substr(0, size);
  }
  return attributes;
}

void setAttributes(const Descriptor& file, const Variables& attributes, const std::string& name) {
  // The old ones go first, since ext4 has one block for them all.
  for (const auto& [key, value] : attributesOf(flistxattr, fgetxattr, file.get())) {
    check(fremovexattr(file.get(), key.c_str()), "removexattr", name.c_str());
  }
  for (const auto& [key, value] : attributes) {
    if (fsetxattr(file.get(), key.c_str(), value.data(), value.size(), 0) == 0) continue;
    if (errno != ENOTSUP && errno != ENOSPC) throw systemError("setxattr", name);
    throw Error("INVALID_FILE", "the file system has no room for the metadata of " + name +
                                    ", or keeps none. Give less, or use a directory on the disk.");
  }
}

}  // namespace

Variables metadataOf(const std::string& path) {
  Variables metadata;
  size_t bytes = 0;
  for (const auto& [name, value] : attributesOf(listxattr, getxattr, path.c_str())) {
    if (bytes + name.size() + value.size() > kMaxShownBytes) continue;
    bytes += name.size() + value.size();
    metadata[name.substr(kPrefix.size())] = value;
  }
  return metadata;
}

void replaceMetadata(const Descriptor& file, const Variables& metadata, const std::string& name,
                     const std::function<void()>& write) {
  const Variables before = attributesOf(flistxattr, fgetxattr, file.get());
  Variables after;
  for (const auto& [key, value] : metadata) after[std::string(kPrefix) + key] = value;
  if (after == before) return write();
  try {
    setAttributes(file, after, name);
    write();
  } catch (const Error&) {
    attempt([&] { setAttributes(file, before, name); });
    throw;
  }
}

void copyMetadata(const std::string& from, const Descriptor& to, const std::string& name) {
  setAttributes(to, attributesOf(listxattr, getxattr, from.c_str()), name);
}

}  // namespace vmfork::agent
