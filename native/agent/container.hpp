#pragma once

#include <string>

// What images count on, because Docker and runc set it up in every container.
namespace vmfork::agent {

// For after the root is switched. A step that fails is a warning on the console.
void setUpAsContainer();

// The text of /etc/hosts, with the names of loopback and this host's.
std::string hostsNaming(const std::string& name, const std::string& previous);

}  // namespace vmfork::agent
