#pragma once

#include <cerrno>
#include <functional>
#include <stdexcept>
#include <string>

namespace vmfork {

// A failure with one of the stable codes of lib/base/errors.ts.
class Error : public std::runtime_error {
 public:
  Error(const char* code, const std::string& message, const char* syscall = "", int errorNumber = 0)
      : std::runtime_error(message), code_(code), syscall_(syscall), errorNumber_(errorNumber) {}

  const char* code() const { return code_; }
  const char* syscall() const { return syscall_; }
  int errorNumber() const { return errorNumber_; }

 private:
  const char* code_;
  const char* syscall_;
  int errorNumber_;
};

// Takes a failure that has no caller to go to, with the work that failed. Any thread may call it.
using Reporter = std::function<void(const char* during, const Error& error)>;

inline Error aborted() {
  return {"ABORTED", "The operation was aborted by its signal."};
}

// Describes a failed system call. `subject` is what it acted on, such as a path.
Error systemError(const char* syscall, const std::string& subject, int errorNumber = errno);

// Turns the exception being handled into an Error.
Error currentError();

// Passes a system call's result through, or throws for a negative one.
template <typename Result>
Result check(Result result, const char* syscall, const char* subject = "") {
  if (result < 0) {
    const int errorNumber = errno;
    throw systemError(syscall, subject, errorNumber);
  }
  return result;
}

template <typename Call>
auto retryInterrupted(Call call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

}  // namespace vmfork
