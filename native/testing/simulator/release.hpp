#pragma once

#include <string>
#include <string_view>

namespace vmfork::simulator {

// The Firecracker release that the simulator stands in for.
class Release {
 public:
  // Takes text such as "1.16.1" or "1.17.0-dev".
  explicit Release(std::string_view text);

  const std::string& text() const { return text_; }
  // Whether this is 1.`minor`.`patch` or later.
  bool isAtLeast(int minor, int patch = 0) const;
  std::string snapshotVersion() const;

 private:
  std::string text_;
  int numbers_[3]{};
};

}  // namespace vmfork::simulator
