#include "agent/operating-system.hpp"

#include <fcntl.h>

#include <ctime>

#include "agent/boot.hpp"
#include "agent/container.hpp"
#include "agent/entropy.hpp"
#include "agent/network.hpp"
#include "agent/overwrite.hpp"
#include "agent/system.hpp"

namespace vmfork::agent {
namespace {

// A full disk has no room for a new file, but the old one's block can be written again. If the guest has
// removed that too, it goes without: it must still fork and roll back.
void replaceEvenIfFull(const std::string& path, const std::string& text) {
  try {
    replaceText(path, text);
  } catch (const Error& error) {
    if (error.errorNumber() != ENOSPC) throw;
    attempt([&] { overwrite(openFile(path, O_WRONLY | O_NOFOLLOW | O_NONBLOCK), text, path); });
  }
}

std::string normalize(const std::string& path) {
  std::string plain;
  for (const std::string& part : split(path, '/')) {
    if (part == "..") {
      if (!plain.empty()) plain.erase(plain.rfind('/'));
    } else if (!part.empty() && part != ".") {
      plain.append("/").append(part);
    }
  }
  return plain.empty() ? "/" : plain;
}

}  // namespace

OperatingSystem::OperatingSystem(std::string root) : root_(std::move(root)) {
  readImageConfig();
  if (isInit()) attempt([this] { makeDirectories(workdir_); });
}

void OperatingSystem::readImageConfig() {
  const std::string path = root_ + "/etc/vmfork/image.json";
  const auto text = readText(path);
  if (!text) return;
  json::Parsed parsed = json::parse(*text);
  if (parsed.status != json::Status::Complete) throw Error("INVALID_FILE", path + " is not JSON.");
  const Request config{std::move(parsed.value), ""};
  for (const std::string& entry : config.texts("env")) {
    const size_t equals = entry.find('=');
    if (equals != std::string::npos) variables_[entry.substr(0, equals)] = entry.substr(equals + 1);
  }
  workdir_ = normalize(config.textOr("workdir", "/"));
  user_ = config.textOr("user", "");
}

Account OperatingSystem::accountFor(const Request& request) const {
  return accounts().find(request.textOr("user", user_));
}

Variables OperatingSystem::environmentFor(const Account& account) const {
  Variables variables = variables_;
  variables.insert({{"PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"},
                    {"HOME", account.home},
                    {"HOSTNAME", hostname_},
                    {"USER", account.name},
                    {"LOGNAME", account.name}});
  return variables;
}

std::string OperatingSystem::resolve(const std::string& path, const Account& account) const {
  if (path.starts_with('/')) return normalize(path);
  if (path == "~" || path.starts_with("~/")) return normalize(account.home + path.substr(1));
  return normalize(workdir_ + "/" + path);
}

void OperatingSystem::setHostname(const std::string& name) {
  hostname_ = name;
  if (isInit()) check(sethostname(name.data(), name.size()), "sethostname", name.c_str());
  replaceEvenIfFull(root_ + "/etc/hostname", name + "\n");
  const std::string hosts = root_ + "/etc/hosts";
  replaceEvenIfFull(hosts, hostsNaming(name, readText(hosts).value_or("")));
}

void OperatingSystem::renew(const Request& request) {
  if (isInit()) reseed(request.body);
  usageBefore_ = readUsage();
  setTime(request);
  setHostname(request.text("hostname"));
  replaceEvenIfFull(root_ + "/etc/machine-id", request.text("machineId") + "\n");
  for (const auto& [name, value] : request.variables("envs")) variables_[name] = value;
}

Reply OperatingSystem::setTime(const Request& request) const {
  const auto timeMs = static_cast<int64_t>(request.number("timeMs"));
  const timespec time{.tv_sec = timeMs / 1000, .tv_nsec = timeMs % 1000 * 1'000'000};
  if (isInit()) check(clock_settime(CLOCK_REALTIME, &time), "clock_settime");
  return {};
}

Reply OperatingSystem::configureNetwork(const Request& request) const {
  const Ipv4Settings settings{.address = parseIpv4(request.text("address")),
                              .gateway = parseIpv4(request.textOr("gateway", "0.0.0.0")),
                              .prefix = static_cast<unsigned>(request.number("prefix", 32))};
  if (isInit()) configureEthernet(settings);
  std::string resolvers;
  for (const std::string& server : request.texts("dns")) resolvers.append("nameserver " + server + "\n");
  if (request.has("dns")) replaceText(root_ + "/etc/resolv.conf", resolvers);
  return {};
}

Descriptor OperatingSystem::openViews() const {
  return isInit() ? Descriptor(check(fcntl(firstRoot(), F_DUPFD_CLOEXEC, 0), "dup"))
                  : openFile(root_, O_PATH);
}

Reply OperatingSystem::metrics() const {
  return describeUsage(usageBefore_, root_ + "/");
}

Reply OperatingSystem::flush() const {
  if (isInit()) sync();
  return {};
}

}  // namespace vmfork::agent
