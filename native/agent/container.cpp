#include "agent/container.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>

#include "agent/system.hpp"

namespace vmfork::agent {
namespace {

using Pair = std::pair<const char*, const char*>;

constexpr std::array<Pair, 5> kSettings{{
    {"/proc/sys/net/ipv4/ip_unprivileged_port_start", "0"},
    {"/proc/sys/net/ipv4/ping_group_range", "0 2147483647"},
    // A container has its host's limits. The kernel derives these from its memory, of which a guest has
    // little.
    {"/proc/sys/fs/inotify/max_user_watches", "524288"},
    {"/proc/sys/fs/inotify/max_user_instances", "1024"},
    {"/proc/sys/fs/file-max", "1048576"},
}};

constexpr std::array<Pair, 6> kLinks{{
    {"/dev/fd", "/proc/self/fd"},
    {"/dev/stdin", "/proc/self/fd/0"},
    {"/dev/stdout", "/proc/self/fd/1"},
    {"/dev/stderr", "/proc/self/fd/2"},
    {"/dev/core", "/proc/kcore"},
    {"/etc/mtab", "/proc/mounts"},
}};

constexpr std::array<Pair, 4> kHosts{{
    {"127.0.0.1", "localhost"},
    {"::1", "localhost"},
    {"::1", "ip6-localhost"},
    {"::1", "ip6-loopback"},
}};

void replaceWithLink(const Pair& link) {
  makeParentDirectories(link.first);
  unlink(link.first);
  check(symlink(link.second, link.first), "symlink", link.first);
}

void raiseLimits() {
  // The kernel's default of 1024 is too few for the agent's pipes, and for many servers.
  const rlimit descriptors{.rlim_cur = 1 << 16, .rlim_max = 1 << 20};
  check(setrlimit(RLIMIT_NOFILE, &descriptors), "setrlimit");
  const rlimit none{.rlim_cur = RLIM_INFINITY, .rlim_max = RLIM_INFINITY};
  check(setrlimit(RLIMIT_NPROC, &none), "setrlimit");
}

// An image may lack it, or leave its mode to a mount.
void openTmpToAll() {
  makeDirectories("/tmp");
  if (namesIn("/tmp").empty()) check(chmod("/tmp", 01777), "chmod", "/tmp");
}

bool maps(const std::string& line, const Pair& host) {
  const auto words = wordsOf(std::string_view(line).substr(0, line.find('#')));
  return !words.empty() && words[0] == host.first && std::ranges::count(words, host.second) > 0;
}

}  // namespace

void setUpAsContainer() {
  for (const Pair& setting : kSettings) attempt([&] { writeSetting(setting.first, setting.second); });
  for (const Pair& link : kLinks) attempt([&] { replaceWithLink(link); });
  attempt(raiseLimits);
  attempt(openTmpToAll);
  // Scripts look for it to learn that no service manager runs.
  attempt([] { openFile("/.dockerenv", O_RDONLY | O_CREAT, 0755); });
}

std::string hostsNaming(const std::string& name, const std::string& previous) {
  constexpr std::string_view kMark = " # vmfork";
  std::vector<std::string> lines = split(previous, '\n');
  std::erase_if(lines, [&](const std::string& line) { return line.empty() || line.ends_with(kMark); });
  std::string hosts;
  for (const std::string& line : lines) hosts.append(line).append("\n");
  for (const Pair& host : kHosts) {
    if (std::ranges::any_of(lines, [&](const std::string& line) { return maps(line, host); })) continue;
    hosts.append(host.first).append(" ").append(host.second).append("\n");
  }
  return hosts.append("127.0.1.1 ").append(name).append(kMark).append("\n");
}

}  // namespace vmfork::agent
