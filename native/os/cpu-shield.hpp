#pragma once

#include <sched.h>

#include <atomic>

#include "os/process.hpp"
#include "os/threads.hpp"

namespace vmfork {

// Keeps starting VMs off the CPUs on which one VM is busy. Loading a VM takes the kernel milliseconds
// that it may not interrupt, so no priority does the same. It is a best effort, and never fails.
class CpuShield : public std::enable_shared_from_this<CpuShield> {
 public:
  CpuShield(const CpuShield&) = delete;
  CpuShield& operator=(const CpuShield&) = delete;
  ~CpuShield() { lower(); }

  // Unless the shield is strict, the VM's CPUs take their share of many processes, and no more.
  void keepOut(const std::shared_ptr<Process>& process);

 private:
  friend class CpuShields;

  struct Confined {
    std::weak_ptr<Process> process;
    cpu_set_t cpus;
    std::vector<pid_t> threads;  // for when no descriptor is left to list them again
  };
  struct Vcpu {
    pid_t thread;
    int cpu;
  };

  CpuShield(TaskPool& beaters, pid_t vm, bool isStrict) : beaters_(beaters), vm_(vm), isStrict_(isStrict) {}
  void raise(Timers& timers, const std::shared_ptr<Process>& vm);
  void watch(Timers& timers, clockid_t clock);
  bool wantsCpu() const;
  void startBeats();
  // Gives every process its CPUs back.
  void lower();

  TaskPool& beaters_;
  const pid_t vm_;
  const bool isStrict_;
  cpu_set_t all_{};
  cpu_set_t outside_{};
  std::vector<Vcpu> vcpus_;
  std::mutex mutex_;
  std::vector<Confined> confined_;  // the VM comes first; empty when it is down
  int arrivals_ = 0;
  std::shared_ptr<std::atomic<bool>> beats_;  // null until they start
};

// Lets one VM have a shield at a time. Two would each send their children to the other's CPUs, so while
// several VMs are being forked, none is up. One thread uses it.
class CpuShields {
 public:
  explicit CpuShields(Timers& timers) : timers_(timers) {}

  // It comes down by itself when the VM turns out to be idle. It is never up if that would leave the
  // others under half of the CPUs, or if somebody else has chosen the VM's CPUs.
  std::shared_ptr<CpuShield> around(const std::shared_ptr<Process>& vm, bool isStrict);
  void stop();

 private:
  void lowerAll();

  Timers& timers_;
  TaskPool beaters_{"vmfork-beat", 4};
  std::vector<std::weak_ptr<CpuShield>> shields_;
};

}  // namespace vmfork
