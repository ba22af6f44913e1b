#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace vmfork::simulator {

// The failures that a test asked for, as a list such as "fail-resume@1,hang-create".
class Faults {
 public:
  explicit Faults(std::string_view list);

  // Counts an occasion for the named fault, and tells whether it strikes this time.
  bool strikes(std::string_view name);
  // Hangs, exits or throws if "hang-", "exit-" or "fail-" was asked for this call.
  void enter(const std::string& call);

 private:
  struct Fault {
    std::string name;
    uint64_t onlyAt = 0;  // zero means every time
    uint64_t occasions = 0;
  };

  std::vector<Fault> faults_;
};

}  // namespace vmfork::simulator
