#pragma once

#include <cerrno>
#include <stdexcept>
#include <string>
#include <system_error>

#include "os/error.hpp"

namespace vmfork::simulator {

// A request that is answered with 400. Its text becomes the fault_message.
class Refusal : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// An error number as Firecracker, a Rust program, words it.
inline std::string osError(int errorNumber = errno) {
  return std::generic_category().message(errorNumber) + " (os error " + std::to_string(errorNumber) + ")";
}

// Runs `work`, and puts the context in front of whatever goes wrong.
template <typename Work>
auto inContext(const std::string& context, Work work) {
  try {
    return work();
  } catch (const std::system_error& error) {
    throw Refusal(context + ": " + osError(error.code().value()));
  } catch (const Error& error) {
    throw Refusal(context + ": " + error.syscall() + ": " + osError(error.errorNumber()));
  } catch (const std::exception& error) {
    throw Refusal(context + ": " + error.what());
  }
}

}  // namespace vmfork::simulator
