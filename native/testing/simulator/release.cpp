#include "testing/simulator/release.hpp"

#include <charconv>
#include <stdexcept>
#include <tuple>

namespace vmfork::simulator {

Release::Release(std::string_view text) : text_(text) {
  const char* next = text_.c_str();
  for (int index = 0; index < 3; ++index) {
    const auto [stop, error] = std::from_chars(next, text_.c_str() + text_.size(), numbers_[index]);
    const bool endsWell = index < 2 ? *stop == '.' : *stop == '\0' || *stop == '-';
    if (error != std::errc() || !endsWell) {
      throw std::invalid_argument("VMFORK_SIMULATOR_VERSION must look like 1.16.1, but is " + text_);
    }
    next = stop + 1;
  }
}

bool Release::isAtLeast(int minor, int patch) const {
  return std::tuple(numbers_[0], numbers_[1], numbers_[2]) >= std::tuple(1, minor, patch);
}

std::string Release::snapshotVersion() const {
  constexpr struct {
    int minor, patch, format;
  } kChanges[] = {{17, 0, 11}, {16, 0, 10}, {15, 0, 9}, {13, 0, 8}, {12, 0, 6},
                  {11, 0, 5},  {10, 1, 4},  {9, 0, 3},  {8, 0, 2}};
  for (const auto& change : kChanges) {
    if (isAtLeast(change.minor, change.patch)) return std::to_string(change.format) + ".0.0";
  }
  return "1.0.0";
}

}  // namespace vmfork::simulator
