#include "agent/usage.hpp"

#include <sys/statvfs.h>

#include "agent/system.hpp"

namespace vmfork::agent {

Usage readUsage() {
  constexpr int64_t kMsPerTick = 10;
  const auto words = wordsOf(split(readText("/proc/stat").value_or(""), '\n').front());
  Usage usage{.oomKills = countOomKills()};
  // The columns of user, nice, system, irq and softirq.
  for (const size_t column : {1, 2, 3, 6, 7}) {
    if (column < words.size()) usage.cpuMs += kMsPerTick * std::stoll(words[column]);
  }
  return usage;
}

int64_t countOomKills() {
  return getpid() == 1 ? numberIn(readText("/proc/vmstat").value_or(""), "oom_kill") : 0;
}

Reply describeUsage(const Usage& before, const std::string& path) {
  const Usage now = readUsage();
  const std::string memory = readText("/proc/meminfo").value_or("");
  const int64_t totalKiB = numberIn(memory, "MemTotal:");
  struct statvfs disk {};
  check(statvfs(path.c_str(), &disk), "statvfs", path.c_str());
  Reply reply;
  reply.fields.number("cpuMs", now.cpuMs - before.cpuMs).number("oomKills", now.oomKills - before.oomKills);
  reply.fields.number("memoryTotalBytes", totalKiB << 10);
  reply.fields.number("memoryUsedBytes", (totalKiB - numberIn(memory, "MemAvailable:")) << 10);
  reply.fields.number("diskTotalBytes", static_cast<int64_t>(disk.f_blocks * disk.f_frsize));
  reply.fields.number("diskUsedBytes", static_cast<int64_t>((disk.f_blocks - disk.f_bfree) * disk.f_frsize));
  return reply;
}

}  // namespace vmfork::agent
