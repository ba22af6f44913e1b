#pragma once

#include <sys/stat.h>

#include <string>

// Whole directory trees. Symbolic links in them are never followed.
namespace vmfork::agent {

struct stat statusOf(const std::string& path);
std::string linkTarget(const std::string& path);
// A path that does not exist is no error.
void removeTree(const std::string& path);
// Renames, or between file systems copies and then removes.
void moveTree(const std::string& from, const std::string& to);

}  // namespace vmfork::agent
