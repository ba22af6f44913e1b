#include "os/cpu-shield.hpp"

#include <algorithm>
#include <fstream>
#include <sstream>
#include <utility>

namespace vmfork {
namespace {

constexpr auto kWatchPeriod = std::chrono::milliseconds(6);
// In /proc/PID/stat, counted from the one after the name.
constexpr int kProcessorField = 37;

// Where each vCPU ran last.
std::vector<int> cpusOfVcpus(const Process& process) {
  std::vector<int> cpus;
  for (const pid_t thread : process.threads()) {
    std::string line;
    std::getline(
        std::ifstream("/proc/" + std::to_string(process.pid()) + "/task/" + std::to_string(thread) + "/stat"),
        line);
    if (line.find("(fc_vcpu") == std::string::npos) continue;
    std::istringstream fields(line.substr(line.rfind(')') + 1));
    std::string skipped;
    for (int field = 1; field < kProcessorField; ++field) fields >> skipped;
    if (int cpu = -1; fields >> cpu && cpu >= 0 && cpu < CPU_SETSIZE) cpus.push_back(cpu);
  }
  return cpus;
}

bool runsOn(pid_t thread, const cpu_set_t& cpus) {
  cpu_set_t current;
  return ::sched_getaffinity(thread, sizeof current, &current) == 0 && CPU_EQUAL(&current, &cpus);
}

// Threads with any other set of CPUs are somebody else's business.
void move(const Process& process, const cpu_set_t& from, const cpu_set_t& to) {
  for (const pid_t thread : process.threads()) {
    if (runsOn(thread, from)) ::sched_setaffinity(thread, sizeof to, &to);
  }
}

}  // namespace

std::shared_ptr<CpuShield> CpuShield::raise(Timers& timers, const std::shared_ptr<Process>& vm) {
  std::shared_ptr<CpuShield> shield(new CpuShield());
  clockid_t clock{};
  if (::sched_getaffinity(0, sizeof shield->all_, &shield->all_) != 0) return shield;
  if (::clock_getcpuclockid(vm->pid(), &clock) != 0) return shield;

  const auto isFree = [&](pid_t thread) { return runsOn(thread, shield->all_); };
  if (!std::ranges::all_of(vm->threads(), isFree)) return shield;

  const std::vector<int> cpus = cpusOfVcpus(*vm);
  cpu_set_t inside{};
  for (const int cpu : cpus) CPU_SET(cpu, &inside);
  CPU_AND(&inside, &inside, &shield->all_);
  const int count = CPU_COUNT(&inside);
  if (count == 0 || count < std::ssize(cpus) || 2 * count > CPU_COUNT(&shield->all_)) return shield;
  CPU_XOR(&shield->outside_, &shield->all_, &inside);

  shield->confined_.push_back({vm, inside});
  move(*vm, shield->all_, inside);
  watch(timers, shield, clock);
  return shield;
}

void CpuShield::watch(Timers& timers, const std::shared_ptr<CpuShield>& shield, clockid_t clock) {
  timers.after(kWatchPeriod, [&timers, weak = std::weak_ptr(shield), clock, before = timeOn(clock)] {
    const auto held = weak.lock();
    if (!held) return;
    if (timeOn(clock) - before < std::chrono::duration<double>(kWatchPeriod) / 10) return held->lower();
    watch(timers, held, clock);
  });
}

void CpuShield::keepOut(const std::shared_ptr<Process>& process) {
  const std::lock_guard lock(mutex_);
  if (confined_.empty()) return;
  confined_.push_back({process, outside_});
  move(*process, all_, outside_);
}

void CpuShield::lower() {
  std::unique_lock lock(mutex_);
  const std::vector<Confined> confined = std::exchange(confined_, {});
  lock.unlock();
  for (const auto& [weak, cpus] : confined) {
    const auto process = weak.lock();
    if (!process) continue;
    // A thread that began during the first pass may have inherited the narrow set.
    for (int pass = 0; pass < 2; ++pass) move(*process, cpus, all_);
  }
}

}  // namespace vmfork
