#include "testing/simulator/files.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include "testing/simulator/refusal.hpp"

namespace vmfork::simulator {
namespace {

template <typename Result>
Result orRefuse(Result result) {
  if (result < 0) throw Refusal(osError());
  return result;
}

}  // namespace

Descriptor openFile(const std::string& path, int flags) {
  return Descriptor(orRefuse(::open(path.c_str(), flags | O_CLOEXEC, 0666)));
}

uint64_t sizeOf(const Descriptor& file) {
  struct stat status {};
  orRefuse(::fstat(file.get(), &status));
  return status.st_size;
}

std::string readAt(const Descriptor& file, uint64_t offset, size_t bytes) {
  std::string text(bytes, '\0');
  text.resize(orRefuse(::pread(file.get(), text.data(), bytes, static_cast<off_t>(offset))));
  return text;
}

void writeAt(const Descriptor& file, uint64_t offset, std::span<const std::byte> bytes) {
  for (size_t done = 0; done < bytes.size();) {
    done +=
        orRefuse(::pwrite(file.get(), &bytes[done], bytes.size() - done, static_cast<off_t>(offset + done)));
  }
}

void resize(const Descriptor& file, uint64_t bytes) {
  orRefuse(::ftruncate(file.get(), static_cast<off_t>(bytes)));
}

void sync(const Descriptor& file) {
  orRefuse(::fsync(file.get()));
}

}  // namespace vmfork::simulator
