#include "os/error.hpp"

#include <system_error>

namespace vmfork {

Error systemError(const char* syscall, const std::string& subject, int errorNumber) {
  const std::string message = syscall + (subject.empty() ? "" : " of " + subject) +
                              " failed: " + std::generic_category().message(errorNumber) + ".";
  // lib/base/errors.ts refines the code and adds the remedy, from the error number.
  return {"SYSTEM_ERROR", message, syscall, errorNumber};
}

Error currentError() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return systemError("malloc", "", ENOMEM);
  } catch (const std::system_error& error) {
    return systemError("clone", "a thread", error.code().value());
  } catch (const std::exception& error) {
    return {"SYSTEM_ERROR", error.what()};
  }
}

}  // namespace vmfork
