#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "os/descriptor.hpp"

namespace vmfork {

// An option without a value is a flag.
using MountOptions = std::vector<std::pair<const char*, std::string>>;

Descriptor newDetachedMount(const char* type, const MountOptions& options);
void attachMount(const Descriptor& mount, const std::string& path);

// It follows the host's mounts and unmounts, and passes none of its own back.
void enterOwnMountNamespace();

// Shows a file of one process's mount namespace in another's, over a file that exists there. It needs root.
void bindAcross(pid_t owner, const std::string& source, pid_t receiver, const std::string& target);

}  // namespace vmfork
