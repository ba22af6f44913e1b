#pragma once

#include <string>
#include <string_view>

#include "uffd/layout.hpp"

namespace vmfork {

// Receives what Firecracker sends as it loads a snapshot: a userfaultfd, and its regions as JSON.
class Handshake {
 public:
  Handshake(Descriptor connection, uint32_t imagePages);

  int fd() const { return connection_.get(); }
  pid_t peer() const { return peer_; }
  bool hasUserfault() const { return userfault_.has_value(); }

  // Reads what has arrived. Gives the layout once all of it has; takeUserfault() is then allowed.
  std::optional<Layout> receive();
  Userfault takeUserfault() { return std::move(userfault_.value()); }  // NOLINT(*-unchecked-optional-access)

 private:
  bool receiveSome();

  Descriptor connection_;
  uint32_t imagePages_;
  pid_t peer_ = 0;
  std::string text_;
  std::optional<Userfault> userfault_;
};

// Gives nothing while the text is incomplete. The regions must cover the image exactly.
std::optional<Layout> parseLayout(std::string_view text, uint32_t imagePages);

}  // namespace vmfork
