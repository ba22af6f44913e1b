#include "os/cpu-shield.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <optional>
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
  setSlice(0, Slice::Short);
  while (goOn) std::this_thread::sleep_for(kBeatPeriod);
}

struct VcpuStatus {
  bool isRunnable = false;
  int lastCpu = -1;
};

// Nothing for a thread that is no vCPU.
std::optional<VcpuStatus> vcpuStatus(pid_t pid, pid_t thread) {
  std::string line;
  std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/task/" + std::to_string(thread) + "/stat"),
               line);
  if (line.find("(fc_vcpu") == std::string::npos) return std::nullopt;
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string field;
  fields >> field;
  VcpuStatus status{.isRunnable = field == "R"};
  for (int skipped = 2; skipped < kProcessorField; ++skipped) fields >> field;
  const bool isKnown = fields >> status.lastCpu && status.lastCpu >= 0 && status.lastCpu < CPU_SETSIZE;
  return isKnown ? std::optional(status) : std::nullopt;
}

}  // namespace

std::shared_ptr<CpuShield> CpuShields::around(const std::shared_ptr<Process>& vm, bool isStrict) {
  // A VM that is forked again gets a new shield in place of its last.
  lowerAll();
  const bool isAlone = std::ranges::all_of(shields_, [&](const auto& weak) {
    const auto other = weak.lock();
    return !other || other->vm_ == vm->pid();
  });
  std::shared_ptr<CpuShield> shield(new CpuShield(beaters_, vm->pid(), isStrict));
  shields_.push_back(shield);
  if (isAlone) shield->raise(timers_, vm);
  return shield;
}

void CpuShields::lowerAll() {
  std::erase_if(shields_, [](const auto& weak) { return weak.expired(); });
  for (const auto& weak : shields_) {
    if (const auto shield = weak.lock()) shield->lower();
  }
}

void CpuShields::stop() {
  lowerAll();
  beaters_.stop();
}

void CpuShield::raise(Timers& timers, const std::shared_ptr<Process>& vm) {
  clockid_t clock{};
  if (::sched_getaffinity(0, sizeof all_, &all_) != 0 || ::clock_getcpuclockid(vm_, &clock) != 0) return;
  const std::vector<pid_t> threads = vm->threads();
  if (!std::ranges::all_of(threads, [&](pid_t thread) { return runsOn(thread, all_); })) return;

  cpu_set_t inside{};
  for (const pid_t thread : threads) {
    const auto status = vcpuStatus(vm_, thread);
    if (!status) continue;
    vcpus_.push_back({thread, status->lastCpu});
    CPU_SET(status->lastCpu, &inside);
  }
  CPU_AND(&inside, &inside, &all_);
  const int count = CPU_COUNT(&inside);
  if (count == 0 || count < std::ssize(vcpus_) || 2 * count > CPU_COUNT(&all_)) return;
  CPU_XOR(&outside_, &all_, &inside);

  confined_.push_back({vm, inside, threads});
  move(threads, all_, inside);
  watch(timers, clock);
}

void CpuShield::watch(Timers& timers, clockid_t clock) {
  timers.after(kWatchPeriod, [&timers, weak = weak_from_this(), clock, before = timeOn(clock)] {
    const auto shield = weak.lock();
    if (!shield) return;
    const bool hasRun = timeOn(clock) - before >= std::chrono::duration<double>(kWatchPeriod) / 10;
    hasRun || shield->wantsCpu() ? shield->watch(timers, clock) : shield->lower();
  });
}

// A VM that is kept waiting uses as little time as an idle one.
bool CpuShield::wantsCpu() const {
  return std::ranges::any_of(vcpus_, [&](const Vcpu& vcpu) {
    return vcpuStatus(vm_, vcpu.thread).value_or(VcpuStatus()).isRunnable;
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
      setSlice(vcpu.thread, Slice::Short);
      beaters_.post([cpu = vcpu.cpu, goOn = beats_] { beatOn(cpu, *goOn); });
    }
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): no thread is to be had
  }
}

void CpuShield::lower() {
  const std::lock_guard lock(mutex_);
  const std::vector<Confined> confined = std::exchange(confined_, {});
  const auto beats = std::exchange(beats_, nullptr);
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
  for (const Vcpu& vcpu : vcpus_) setSlice(vcpu.thread, Slice::Ordinary);
}

}  // namespace vmfork
