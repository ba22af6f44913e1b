#include "agent/layer.hpp"

#include <fcntl.h>
#include <linux/limits.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>

#include <algorithm>
#include <map>

#include "agent/changes.hpp"
#include "agent/system.hpp"
#include "agent/trees.hpp"

namespace vmfork::agent {
namespace {

constexpr size_t kTarBlockBytes = 512;
constexpr size_t kNameBytes = 100;

struct Entry {
  std::string name;
  char type = '0';
  struct stat status {};
  uint64_t size = 0;
  std::string target{};
  std::string records{};
};

// Its length counts the digits of the length too.
std::string paxRecord(const std::string& key, const std::string& value) {
  const size_t rest = key.size() + value.size() + 3;
  const size_t length = rest + std::to_string(rest + std::to_string(rest).size()).size();
  return std::to_string(length).append(" ").append(key).append("=").append(value).append("\n");
}

std::string attributeRecords(const std::string& path) {
  static std::string buffer(XATTR_LIST_MAX, '\0');
  const ssize_t length = llistxattr(path.c_str(), buffer.data(), buffer.size());
  if (length < 0 && errno != ENOTSUP) throw systemError("listxattr", path);
  std::string records;
  for (const std::string& name :
       split(std::string_view(buffer).substr(0, std::max<ssize_t>(length, 0)), '\0')) {
    if (name.empty()) continue;
    const ssize_t size = lgetxattr(path.c_str(), name.c_str(), buffer.data(), buffer.size());
    records += paxRecord("SCHILY.xattr." + name, buffer.substr(0, check(size, "getxattr", path.c_str())));
  }
  return records;
}

class LayerWriter {
 public:
  explicit LayerWriter(Outlet& outlet) : outlet_(outlet) {}

  void add(const Change& change) {
    const std::string name = change.path.substr(1);
    const size_t base = name.rfind('/') + 1;
    if (change.now && name.compare(base, 4, ".wh.") == 0) {
      throw Error("INVALID_FILE",
                  "a layer cannot hold " + change.path + ", which it reads as a removal. Rename it.");
    }
    // A socket means nothing without its listener.
    if (change.now && !S_ISSOCK(change.now->st_mode)) return addFile(name, *change.now);
    if (change.before && !change.isImplied) writeEntry({std::string(name).insert(base, ".wh.")});
  }

  void finish() { outlet_.write(std::string(2 * kTarBlockBytes, '\0')); }

 private:
  void addFile(const std::string& name, const struct stat& status) {
    const std::string path = "now/" + name;
    Entry entry{.name = name, .status = status, .records = attributeRecords(path)};
    const mode_t mode = status.st_mode;
    const bool isLinked = !S_ISDIR(mode) && status.st_nlink > 1;
    const std::string& first =
        isLinked ? names_.try_emplace({status.st_dev, status.st_ino}, name).first->second : name;
    if (first != name) {
      entry.type = '1';
      entry.target = first;
    } else if (S_ISLNK(mode)) {
      entry.type = '2';
      entry.target = linkTarget(path);
    } else if (S_ISREG(mode)) {
      entry.size = status.st_size;
    } else {
      entry.type = S_ISCHR(mode) ? '3' : S_ISBLK(mode) ? '4' : S_ISDIR(mode) ? '5' : '6';
    }
    writeEntry(entry);
    if (entry.size > 0) writeContents(path, entry.size);
  }

  void writeEntry(const Entry& entry) {
    constexpr uint64_t kMaxShort = 07777777;
    constexpr uint64_t kMaxLong = 077777777777;
    std::string records = entry.records;
    if (entry.name.size() > kNameBytes) records += paxRecord("path", entry.name);
    if (entry.target.size() > kNameBytes) records += paxRecord("linkpath", entry.target);
    if (entry.size > kMaxLong) records += paxRecord("size", std::to_string(entry.size));
    if (entry.status.st_uid > kMaxShort) records += paxRecord("uid", std::to_string(entry.status.st_uid));
    if (entry.status.st_gid > kMaxShort) records += paxRecord("gid", std::to_string(entry.status.st_gid));
    if (!records.empty()) {
      writeHeader({.name = "pax", .type = 'x', .size = records.size()});
      outlet_.write(records);
      pad(records.size());
    }
    writeHeader(entry);
  }

  // The offsets and widths are those of POSIX's ustar format.
  void writeHeader(const Entry& entry) {
    std::string header(kTarBlockBytes, '\0');
    const auto putOctal = [&](size_t offset, size_t width, uint64_t value) {
      for (size_t digit = width - 1; digit-- > 0; value >>= 3)
        header[offset + digit] = static_cast<char>('0' + (value & 7));
    };
    entry.name.copy(header.data(), kNameBytes);
    putOctal(100, 8, entry.status.st_mode & 07777);
    putOctal(108, 8, entry.status.st_uid);
    putOctal(116, 8, entry.status.st_gid);
    putOctal(124, 12, entry.size);
    putOctal(136, 12, std::max<time_t>(entry.status.st_mtim.tv_sec, 0));
    header[156] = entry.type;
    entry.target.copy(&header[157], kNameBytes);
    std::string_view(
        "ustar\0"
        "00",
        8)
        .copy(&header[257], 8);
    putOctal(329, 8, major(entry.status.st_rdev));
    putOctal(337, 8, minor(entry.status.st_rdev));
    uint64_t sum = uint64_t{8} * ' ';
    for (const char byte : header) sum += static_cast<unsigned char>(byte);
    putOctal(148, 8, sum);
    outlet_.write(header);
  }

  void writeContents(const std::string& path, uint64_t size) {
    const Descriptor file = openFile(path, O_RDONLY | O_NOFOLLOW);
    for (uint64_t left = size; left > 0;) {
      const std::string_view part = readSome(file.get(), left, path).value_or("");
      if (part.empty()) throw systemError("read", path, ENODATA);
      outlet_.write(part);
      left -= part.size();
    }
    pad(size);
  }

  void pad(uint64_t size) { outlet_.write(std::string(-size % kTarBlockBytes, '\0')); }

  Outlet& outlet_;
  // The first name of each file that has several.
  std::map<std::pair<dev_t, ino_t>, std::string> names_;
};

}  // namespace

void writeLayer(Outlet& outlet) {
  LayerWriter writer(outlet);
  visitChanges([&](const Change& change) { writer.add(change); });
  writer.finish();
}

}  // namespace vmfork::agent
