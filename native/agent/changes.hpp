#pragma once

#include <sys/stat.h>

#include <functional>
#include <optional>
#include <string>

#include "agent/helper.hpp"

// How the guest's root differs from its image. The working directory must have three views of the root:
// "before" is the image, "now" the root without its mounts, and "writes/upper" the overlay's top.
namespace vmfork::agent {

struct Change {
  // Absolute.
  std::string path;
  std::optional<struct stat> before;
  std::optional<struct stat> now;
  // Whether it went with a directory above it.
  bool isImplied = false;
};

// Visits each directory before its entries, also one that only leads to a change. The files that the agent
// writes are left out.
void visitChanges(const std::function<void(const Change&)>& visit);

// A line of JSON for each change, with a version of the path `before` and `now`. A directory's starts with d.
void listChanges(Outlet& outlet);

}  // namespace vmfork::agent
