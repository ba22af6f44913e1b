#include "agent/system.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <memory>

namespace vmfork::agent {

void say(const std::string& line) {
  const std::string text = "vmfork-agent " + line + "\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, text.data(), text.size());
}

Pipe::Pipe() {
  std::array<int, 2> ends{};
  check(pipe2(ends.data(), O_CLOEXEC), "pipe");
  reader.reset(ends[0]);
  writer.reset(ends[1]);
}

Descriptor nonBlocking(Descriptor end) {
  check(fcntl(end.get(), F_SETFL, O_NONBLOCK), "fcntl");
  return end;
}

Descriptor openFile(const std::string& path, int flags, mode_t mode) {
  return Descriptor(check(open(path.c_str(), flags | O_CLOEXEC | O_NOCTTY, mode), "open", path.c_str()));
}

std::optional<std::string> readText(const std::string& path) {
  constexpr size_t kMaxBytes = size_t{16} << 20;
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK));
  if (!file) return std::nullopt;
  std::string text;
  std::array<char, 4096> chunk{};
  while (text.size() < kMaxBytes) {
    const ssize_t count = check(read(file.get(), chunk.data(), chunk.size()), "read", path.c_str());
    if (count == 0) return text;
    text.append(chunk.data(), count);
  }
  throw systemError("read", path, EFBIG);
}

std::optional<std::string_view> readSome(int fd, size_t maxBytes, const std::string& name) {
  static std::array<char, size_t{256} << 10> scratch;
  const ssize_t count = read(fd, scratch.data(), std::min(maxBytes, scratch.size()));
  if (count < 0 && errno == EAGAIN) return std::nullopt;
  return std::string_view(scratch.data(), check(count, "read", name.c_str()));
}

void writeAll(int fd, std::string_view bytes, const std::string& name) {
  while (!bytes.empty()) {
    bytes.remove_prefix(check(write(fd, bytes.data(), bytes.size()), "write", name.c_str()));
  }
}

void replaceText(const std::string& path, std::string_view text) {
  makeParentDirectories(path);
  const std::string draft = path + ".vmfork";
  unlink(draft.c_str());
  try {
    writeAll(openFile(draft, O_WRONLY | O_CREAT | O_EXCL, 0644).get(), text, path);
    check(rename(draft.c_str(), path.c_str()), "rename", path.c_str());
  } catch (const Error&) {
    unlink(draft.c_str());
    throw;
  }
}

void writeSetting(const std::string& path, std::string_view value) {
  writeAll(openFile(path, O_WRONLY).get(), value, path);
}

std::string joinPath(const std::string& directory, const std::string& name) {
  return directory + (directory.ends_with('/') ? "" : "/") + name;
}

bool makeDirectories(const std::string& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode)) return false;
  for (size_t end = path.find('/', 1);; end = path.find('/', end + 1)) {
    const std::string part = path.substr(0, end);
    if (mkdir(part.c_str(), 0777) < 0 && errno != EEXIST) throw systemError("mkdir", part);
    if (end == std::string::npos) break;
  }
  if (stat(path.c_str(), &status) < 0 || !S_ISDIR(status.st_mode)) throw systemError("mkdir", path, EEXIST);
  return true;
}

void makeParentDirectories(const std::string& path) {
  const size_t slash = path.rfind('/', path.find_last_not_of('/'));
  if (slash == std::string::npos || slash == 0) return;
  const std::string parent = path.substr(0, slash);
  struct stat status {};
  // If something else is in the way, the caller's own system call says so best.
  if (stat(parent.c_str(), &status) < 0) makeDirectories(parent);
}

std::vector<std::string> namesIn(const std::string& directory) {
  const auto closeStream = [](DIR* open) { closedir(open); };
  const std::unique_ptr<DIR, decltype(closeStream)> stream(opendir(directory.c_str()), closeStream);
  if (!stream) throw systemError("opendir", directory);
  std::vector<std::string> names;
  while (const dirent* entry = readdir(stream.get())) {
    const std::string_view name = entry->d_name;
    if (name != "." && name != "..") names.emplace_back(name);
  }
  std::ranges::sort(names);
  return names;
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  while (true) {
    const size_t end = text.find(separator);
    parts.emplace_back(text.substr(0, end));
    if (end == std::string_view::npos) return parts;
    text.remove_prefix(end + 1);
  }
}

std::vector<std::string> wordsOf(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  std::vector<std::string> words;
  for (size_t start = text.find_first_not_of(kBlanks); start != std::string_view::npos;) {
    const size_t end = text.find_first_of(kBlanks, start);
    words.emplace_back(text.substr(start, end - start));
    start = text.find_first_not_of(kBlanks, end);
  }
  return words;
}

int64_t numberIn(std::string_view lines, std::string_view name) {
  for (size_t at = lines.find(name); at != std::string_view::npos; at = lines.find(name, at + 1)) {
    if (at > 0 && lines[at - 1] != '\n') continue;
    const auto words = wordsOf(lines.substr(at, lines.find('\n', at) - at));
    if (words.size() > 1 && words[0] == name) return std::stoll(words[1]);
  }
  return 0;
}

}  // namespace vmfork::agent
