#pragma once

#include <sched.h>

#include <atomic>

#include "os/process.hpp"
#include "os/threads.hpp"

namespace vmfork {

// Keeps starting VMs off the CPUs on which one VM is busy. Loading a VM takes the kernel milliseconds
// that it may not interrupt, so no priority does the same. It is a best effort, and never fails.
class CpuShield {
 public:
  // It comes down by itself when the VM turns out to be idle. It is never up if that would leave the
  // others under half of the CPUs, or if somebody else has chosen the VM's CPUs.
  static std::shared_ptr<CpuShield> raise(Timers& timers, TaskPool& beaters,
                                          const std::shared_ptr<Process>& vm, bool isStrict);
  CpuShield(const CpuShield&) = delete;
  CpuShield& operator=(const CpuShield&) = delete;
  ~CpuShield() { lower(); }

  // Unless the shield is strict, the VM's CPUs take their share of many processes, and no more.
  void keepOut(const std::shared_ptr<Process>& process);
  // Gives every process its CPUs back.
  void lower();

 private:
  struct Confined {
    std::weak_ptr<Process> process;
    cpu_set_t cpus;
    std::vector<pid_t> threads;  // for when no descriptor is left to list them again
  };
  struct Vcpu {
    pid_t thread;
    int cpu;
  };

  CpuShield(TaskPool& beaters, bool isStrict) : beaters_(beaters), isStrict_(isStrict) {}
  static std::vector<Vcpu> findVcpus(pid_t pid, const std::vector<pid_t>& threads);
  static void watch(Timers& timers, const std::shared_ptr<CpuShield>& shield, clockid_t clock);
  void startBeats();

  TaskPool& beaters_;
  const bool isStrict_;
  cpu_set_t all_{};
  cpu_set_t outside_{};
  std::vector<Vcpu> vcpus_;
  std::mutex mutex_;
  std::vector<Confined> confined_;  // the VM comes first; empty when it is down
  int arrivals_ = 0;
  std::shared_ptr<std::atomic<bool>> beats_;  // null until they start
};

}  // namespace vmfork
