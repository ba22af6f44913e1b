#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "os/descriptor.hpp"

// Text with descriptors, over a Unix socket that keeps messages apart.
namespace vmfork {

constexpr size_t kMaxMessageBytes = 65536;
constexpr size_t kMaxMessageFiles = 64;

struct Message {
  std::string text;  // empty once the other end has closed
  std::vector<Descriptor> files;
  // Set if this process had no room for all of them.
  bool lacksFiles = false;
};

// Returns false if a socket that does not block is full. What is sent to one that has closed is lost.
bool sendMessage(int socket, std::string_view text, std::span<const int> files = {});
// Gives nothing if a socket that does not block is empty.
std::optional<Message> receiveMessage(int socket);

}  // namespace vmfork
