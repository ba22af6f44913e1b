#pragma once

#include <string>
#include <string_view>

#include "os/descriptor.hpp"

// Gives a file new contents, or fails for want of room and leaves it the old ones. It stays the same inode,
// with its links, attributes and readers.
namespace vmfork::agent {

// A file without a name beside `path`, in which new contents can gather. /proc and the like give none.
Descriptor openSpoolBeside(const std::string& path);

void overwrite(const Descriptor& file, std::string_view contents, const std::string& name);
void overwrite(const Descriptor& file, const Descriptor& spool, const std::string& name);

}  // namespace vmfork::agent
