#include "agent/operating-system.hpp"

#include <fcntl.h>
#include <linux/random.h>
#include <sys/ioctl.h>

#include <array>
#include <ctime>

#include "agent/network.hpp"
#include "agent/overwrite.hpp"
#include "agent/system.hpp"

namespace vmfork::agent {
namespace {

void reseed(const std::string& entropy) {
  // The layout of rand_pool_info, whose last member has no length.
  struct {
    int bits = 0;
    int bytes = 0;
    std::array<char, 512> data{};
  } pool;
  pool.bytes = static_cast<int>(entropy.copy(pool.data.data(), pool.data.size()));
  pool.bits = pool.bytes * 8;
  const Descriptor device = openFile("/dev/urandom", O_WRONLY);
  check(ioctl(device.get(), RNDADDENTROPY, &pool), "ioctl", "/dev/urandom");
  // Otherwise the generator would keep the key that all siblings share for up to a minute.
  check(ioctl(device.get(), RNDRESEEDCRNG), "ioctl", "/dev/urandom");
}

std::string hostsNaming(const std::string& name, const std::string& previous) {
  constexpr std::string_view kMark = " # vmfork";
  std::string hosts;
  for (const std::string& line : split(previous, '\n')) {
    if (!line.empty() && !line.ends_with(kMark)) hosts.append(line).append("\n");
  }
  if (hosts.find("localhost") == std::string::npos) hosts += "127.0.0.1 localhost\n::1 localhost\n";
  return hosts.append("127.0.1.1 ").append(name).append(kMark).append("\n");
}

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
                    {"USER", account.name},
                    {"LOGNAME", account.name}});
  return variables;
}

std::string OperatingSystem::resolve(const std::string& path, const Account& account) const {
  if (path.starts_with('/')) return normalize(path);
  if (path == "~" || path.starts_with("~/")) return normalize(account.home + path.substr(1));
  const bool fromHome = workdir_ == "/" && access(account.home.c_str(), F_OK) == 0;
  return normalize((fromHome ? account.home : workdir_) + "/" + path);
}

void OperatingSystem::setHostname(const std::string& name) const {
  if (isInit()) check(sethostname(name.data(), name.size()), "sethostname", name.c_str());
  replaceEvenIfFull(root_ + "/etc/hostname", name + "\n");
  const std::string hosts = root_ + "/etc/hosts";
  replaceEvenIfFull(hosts, hostsNaming(name, readText(hosts).value_or("")));
}

void OperatingSystem::renew(const Request& request) {
  if (isInit()) reseed(request.body);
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

Reply OperatingSystem::flush() const {
  if (isInit()) sync();
  return {};
}

}  // namespace vmfork::agent
