#include "testing/simulator/faults.hpp"

#include <unistd.h>

#include <algorithm>
#include <charconv>

#include "testing/simulator/log.hpp"
#include "testing/simulator/refusal.hpp"

namespace vmfork::simulator {
namespace {

bool isKnown(const std::string& name) {
  for (const std::string action : {"fail-", "hang-", "exit-"}) {
    for (const char* call : {"boot", "pause", "resume", "create", "load", "drive"}) {
      if (name == action + call) return true;
    }
  }
  return name == "no-vmstate-on-enotdir" || name == "no-userfaultfd" || name == "fail-memory-write" ||
         name == "fail-memory-sync";
}

}  // namespace

Faults::Faults(std::string_view list) {
  while (!list.empty()) {
    const std::string_view item = list.substr(0, list.find(','));
    list.remove_prefix(std::min(item.size() + 1, list.size()));
    Fault fault{.name = std::string(item.substr(0, item.find('@')))};
    bool isValid = isKnown(fault.name);
    if (fault.name != item) {
      const char* end = item.data() + item.size();
      isValid &= std::from_chars(item.data() + fault.name.size() + 1, end, fault.onlyAt).ptr == end;
      isValid &= fault.onlyAt > 0;
    }
    if (!isValid) {
      throw std::invalid_argument("VMFORK_SIMULATOR_FAULTS has no fault \"" + std::string(item) +
                                  "\". docs/testing.md lists them.");
    }
    faults_.push_back(std::move(fault));
  }
}

bool Faults::strikes(std::string_view name) {
  bool isDue = false;
  for (Fault& fault : faults_) {
    if (fault.name == name) isDue |= ++fault.occasions == fault.onlyAt || fault.onlyAt == 0;
  }
  return isDue;
}

void Faults::enter(const std::string& call) {
  if (strikes("hang-" + call)) {
    for (;;) ::pause();
  }
  if (strikes("exit-" + call)) exitWith(kExitFailure, "The fault exit-" + call + " struck.");
  if (strikes("fail-" + call)) throw Refusal("The simulated fault fail-" + call + " struck.");
}

}  // namespace vmfork::simulator
