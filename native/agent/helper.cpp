#include "agent/helper.hpp"

#include <fcntl.h>
#include <sys/syscall.h>

#include <climits>

#include "agent/system.hpp"
#include "agent/wire.hpp"

namespace vmfork::agent {
namespace {

constexpr std::string_view kSuccess = "done";

// Gives the status: `kSuccess`, or an errno and a message.
std::string run(const HelperWork& work, int directory, int output, int status) {
  try {
    check(dup2(output, STDOUT_FILENO), "dup2");
    check(dup2(status, STDERR_FILENO), "dup2");
    if (directory >= 0) check(fchdir(directory), "fchdir");
    // A command's input would not end while a copy of its pipe is open.
    check(syscall(SYS_close_range, STDERR_FILENO + 1, UINT_MAX, 0), "close_range");
    Outlet outlet(STDOUT_FILENO);
    work(outlet);
    outlet.flush();
    return std::string(kSuccess);
  } catch (const std::exception&) {
    const Error error = currentError();
    return std::to_string(error.errorNumber()).append(" ").append(error.what()).substr(0, PIPE_BUF);
  }
}

}  // namespace

void Outlet::write(std::string_view bytes) {
  if (buffer_.append(bytes).size() >= kMaxBodyBytes) flush();
}

void Outlet::flush() {
  writeAll(fd_, buffer_, "a helper's output");
  buffer_.clear();
}

Helper startHelper(const HelperWork& work, int directory) {
  Pipe output;
  Pipe status;
  // Each reply then carries a full body. A smaller pipe is only slower.
  fcntl(output.writer.get(), F_SETPIPE_SZ, kMaxBodyBytes);
  if (check(fork(), "fork") == 0) {
    const std::string outcome = run(work, directory, output.writer.get(), status.writer.get());
    _exit(::write(STDERR_FILENO, outcome.data(), outcome.size()) < 0 ? 1 : 0);
  }
  return {nonBlocking(std::move(output.reader)), nonBlocking(std::move(status.reader))};
}

void checkHelper(const Descriptor& status) {
  const std::string outcome(readSome(status.get(), PIPE_BUF, "a helper's status").value_or(""));
  if (outcome == kSuccess) return;
  if (outcome.empty())
    throw Error("SYSTEM_ERROR", "the agent's helper was killed. Give the guest more memory.");
  throw Error("SYSTEM_ERROR", outcome.substr(outcome.find(' ') + 1), "", std::stoi(outcome));
}

}  // namespace vmfork::agent
