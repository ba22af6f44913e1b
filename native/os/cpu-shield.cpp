#include "os/cpu-shield.hpp"

#include <algorithm>
#include <fstream>
#include <sstream>
#include <system_error>
#include <utility>

namespace vmfork {
namespace {

constexpr auto kWatchPeriod = std::chrono::milliseconds(6);
constexpr auto kBeatPeriod = std::chrono::microseconds(400);
// In /proc/PID/stat, counted from the one after the name.
constexpr int kProcessorField = 37;

bool runsOn(pid_t thread, const cpu_set_t& cpus) {
  cpu_set_t current;
  return ::sched_getaffinity(thread, sizeof current, &current) == 0 && CPU_EQUAL(&current, &cpus);
}

// Threads with any other set of CPUs are somebody else's business.
void move(const std::vector<pid_t>& threads, const cpu_set_t& from, const cpu_set_t& to) {
  for (const pid_t thread : threads) {
    if (runsOn(thread, from)) ::sched_setaffinity(thread, sizeof to, &to);
  }
}

// The scheduler takes a CPU from a busy thread only at its tick, up to 10 ms later, or when another thread
// wakes there. These wakings give a waiting vCPU its turn on time.
void beatOn(int cpu, const std::atomic<bool>& goOn) {
  cpu_set_t only{};
  CPU_SET(cpu, &only);
  if (::sched_setaffinity(0, sizeof only, &only) != 0) return;
  while (goOn) std::this_thread::sleep_for(kBeatPeriod);
}

}  // namespace

std::shared_ptr<CpuShield> CpuShield::raise(Timers& timers, TaskPool& beaters,
                                            const std::shared_ptr<Process>& vm, bool isStrict) {
  std::shared_ptr<CpuShield> shield(new CpuShield(beaters, isStrict));
  clockid_t clock{};
  if (::sched_getaffinity(0, sizeof shield->all_, &shield->all_) != 0) return shield;
  if (::clock_getcpuclockid(vm->pid(), &clock) != 0) return shield;

  const std::vector<pid_t> threads = vm->threads();
  const auto isFree = [&](pid_t thread) { return runsOn(thread, shield->all_); };
  if (!std::ranges::all_of(threads, isFree)) return shield;

  shield->vcpus_ = findVcpus(vm->pid(), threads);
  cpu_set_t inside{};
  for (const Vcpu& vcpu : shield->vcpus_) CPU_SET(vcpu.cpu, &inside);
  CPU_AND(&inside, &inside, &shield->all_);
  const int count = CPU_COUNT(&inside);
  if (count == 0 || count < std::ssize(shield->vcpus_) || 2 * count > CPU_COUNT(&shield->all_)) return shield;
  CPU_XOR(&shield->outside_, &shield->all_, &inside);

  shield->confined_.push_back({vm, inside, threads});
  move(threads, shield->all_, inside);
  watch(timers, shield, clock);
  return shield;
}

// Each comes with the CPU on which it ran last.
std::vector<CpuShield::Vcpu> CpuShield::findVcpus(pid_t pid, const std::vector<pid_t>& threads) {
  std::vector<Vcpu> vcpus;
  for (const pid_t thread : threads) {
    std::string line;
    std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/task/" + std::to_string(thread) + "/stat"),
                 line);
    if (line.find("(fc_vcpu") == std::string::npos) continue;
    std::istringstream fields(line.substr(line.rfind(')') + 1));
    std::string skipped;
    for (int field = 1; field < kProcessorField; ++field) fields >> skipped;
    if (int cpu = -1; fields >> cpu && cpu >= 0 && cpu < CPU_SETSIZE) vcpus.push_back({thread, cpu});
  }
  return vcpus;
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
  // One child leaves the VM's CPUs quiet.
  if (++arrivals_ == 2) startBeats();
  if (!isStrict_ && arrivals_ % (CPU_COUNT(&all_) / std::ssize(vcpus_)) == 0) return;
  confined_.push_back({process, outside_, process->threads()});
  move(confined_.back().threads, all_, outside_);
}

void CpuShield::startBeats() {
  const auto vm = confined_.front().process.lock();
  if (!vm || vm->hasExited()) return;
  beats_ = std::make_shared<std::atomic<bool>>(true);
  try {
    for (const Vcpu& vcpu : vcpus_) {
      makePrompt(vcpu.thread);
      beaters_.post([cpu = vcpu.cpu, goOn = beats_] { beatOn(cpu, *goOn); });
    }
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): no thread is to be had
  }
}

void CpuShield::lower() {
  std::unique_lock lock(mutex_);
  const std::vector<Confined> confined = std::exchange(confined_, {});
  const auto beats = std::exchange(beats_, nullptr);
  lock.unlock();
  for (const auto& [weak, cpus, threads] : confined) {
    const auto process = weak.lock();
    if (!process || process->hasExited()) continue;
    move(threads, cpus, all_);
    // Threads that began since have inherited the narrow set, and none of them starts others.
    move(process->threads(), cpus, all_);
  }
  if (!beats) return;
  *beats = false;
  const auto vm = confined.front().process.lock();
  if (!vm || vm->hasExited()) return;
  for (const Vcpu& vcpu : vcpus_) makeOrdinary(vcpu.thread);
}

}  // namespace vmfork
