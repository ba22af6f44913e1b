#pragma once

#include <functional>
#include <string>

#include "agent/wire.hpp"
#include "os/descriptor.hpp"

// A file's metadata is its extended attributes below "user.e2b.", where programs made for E2B look for it.
namespace vmfork::agent {

// Leaves out what cannot be read, and what would not fit into a reply.
Variables metadataOf(const std::string& path);

// Gives the file this metadata and no other. If that or `write` fails, it gets its old metadata back.
void replaceMetadata(const Descriptor& file, const Variables& metadata, const std::string& name,
                     const std::function<void()>& write);

void copyMetadata(const std::string& from, const Descriptor& to, const std::string& name);

}  // namespace vmfork::agent
