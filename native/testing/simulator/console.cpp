#include "testing/simulator/console.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "testing/simulator/files.hpp"

namespace vmfork::simulator {
namespace {

constexpr int kReaderWaitMs = 5;

void stopBlocking(int fd) {
  ::fcntl(fd, F_SETFL, ::fcntl(fd, F_GETFL) | O_NONBLOCK);
}

bool isTerminalOrFifo(int fd) {
  struct stat status {};
  return ::isatty(fd) == 1 || (::fstat(fd, &status) == 0 && S_ISFIFO(status.st_mode));
}

}  // namespace

Console::Console(EventLoop& loop, const std::string& outputPath, std::function<void()> onInput) {
  if (!outputPath.empty()) {
    outputFile_ = openFile(outputPath, O_WRONLY | O_CREAT | O_NONBLOCK);
    return;
  }
  stopBlocking(STDOUT_FILENO);
  if (!isTerminalOrFifo(STDIN_FILENO)) return;
  stopBlocking(STDIN_FILENO);
  loop.watch(STDIN_FILENO, EPOLLIN | EPOLLET, [this, onInput = std::move(onInput)] {
    hasInput_ = true;
    onInput();
    return true;
  });
}

size_t Console::receive(char* bytes, size_t capacity) {
  char buffer[64];  // `bytes` is guest memory, which the kernel may not touch
  hasInput_ = false;
  const ssize_t count = ::read(STDIN_FILENO, buffer, std::min(capacity, sizeof buffer));
  if (count <= 0) return 0;
  // Bytes that are already waiting raise no further event.
  hasInput_ = true;
  std::memcpy(bytes, buffer, count);
  return count;
}

size_t Console::send(const char* bytes, size_t count) {
  const std::string copy(bytes, count);
  pollfd output{.fd = outputFile_ ? outputFile_.get() : STDOUT_FILENO, .events = POLLOUT, .revents = 0};
  const ssize_t sent = ::write(output.fd, copy.data(), count);
  if (sent >= 0) return sent;
  if (errno != EAGAIN) return count;  // nobody is listening
  ::poll(&output, 1, kReaderWaitMs);
  return 0;
}

}  // namespace vmfork::simulator
