#include "agent/overwrite.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <array>
#include <climits>
#include <cstdlib>

#include "agent/system.hpp"

namespace vmfork::agent {
namespace {

off_t sizeOf(const Descriptor& file) {
  struct stat status {};
  check(fstat(file.get(), &status), "fstat");
  return status.st_size;
}

void makeRoom(const Descriptor& file, off_t size, const std::string& name) {
  if (size == 0 || fallocate(file.get(), FALLOC_FL_KEEP_SIZE, 0, size) == 0) return;
  const int cause = errno;
  if (cause != ENOSPC && cause != EDQUOT && cause != EFBIG) return;
  // This frees what was allocated before the room ran out.
  check(ftruncate(file.get(), sizeOf(file)), "ftruncate", name.c_str());
  throw systemError("write", name, cause);
}

}  // namespace

Descriptor openSpoolBeside(const std::string& path) {
  std::array<char, PATH_MAX> resolved{};
  if (!realpath(path.c_str(), resolved.data())) return {};
  const std::string real = resolved.data();
  // An overlay has no O_TMPFILE before Linux 6.10.
  std::string name = real.substr(0, real.rfind('/')) + "/.vmfork-write-XXXXXX";
  Descriptor spool(mkostemp(name.data(), O_CLOEXEC));
  if (!spool && errno == ENOSPC) throw systemError("write", path);
  if (spool) check(unlink(name.c_str()), "unlink", name.c_str());
  return spool;
}

void overwrite(const Descriptor& file, std::string_view contents, const std::string& name) {
  const auto size = static_cast<off_t>(contents.size());
  makeRoom(file, size, name);
  writeAll(file.get(), contents, name);
  check(ftruncate(file.get(), size), "ftruncate", name.c_str());
}

void overwrite(const Descriptor& file, const Descriptor& spool, const std::string& name) {
  const off_t size = sizeOf(spool);
  makeRoom(file, size, name);
  check(lseek(spool.get(), 0, SEEK_SET), "lseek");
  for (auto part = readSome(spool.get(), size, name); part && !part->empty();
       part = readSome(spool.get(), size, name)) {
    writeAll(file.get(), *part, name);
  }
  check(ftruncate(file.get(), size), "ftruncate", name.c_str());
}

}  // namespace vmfork::agent
