#pragma once

#include <map>
#include <string>

namespace vmfork::agent {

// The kernel's command line. A word without "=" has an empty value.
using BootArguments = std::map<std::string, std::string>;

// Takes the guest from the initrd to its own root, with the usual file systems mounted.
BootArguments boot();

// The root directory of the file system that takes the guest's writes, or -1 if they go to memory. It stays
// open.
int writableDisk();
// The initrd's root, under which the parts of the guest's root are mounted. It stays open.
int firstRoot();

// Ends the VM: Firecracker exits when its guest reboots.
[[noreturn]] void endMachine();

}  // namespace vmfork::agent
