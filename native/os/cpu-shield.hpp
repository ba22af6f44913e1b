#pragma once

#include <sched.h>

#include "os/process.hpp"
#include "os/threads.hpp"

namespace vmfork {

// Keeps starting VMs off the CPUs on which one VM is busy. Loading a VM takes the kernel milliseconds
// that it may not interrupt, so no priority does the same. It is a best effort, and never fails.
class CpuShield {
 public:
  // It comes down by itself when the VM turns out to be idle. It is never up if that would leave the
  // others under half of the CPUs, or if somebody else has chosen the VM's CPUs.
  static std::shared_ptr<CpuShield> raise(Timers& timers, const std::shared_ptr<Process>& vm);
  CpuShield(const CpuShield&) = delete;
  CpuShield& operator=(const CpuShield&) = delete;
  ~CpuShield() { lower(); }

  void keepOut(const std::shared_ptr<Process>& process);
  // Gives every process its CPUs back.
  void lower();

 private:
  struct Confined {
    std::weak_ptr<Process> process;
    cpu_set_t cpus;
  };

  CpuShield() = default;
  static void watch(Timers& timers, const std::shared_ptr<CpuShield>& shield, clockid_t clock);

  cpu_set_t all_{};
  cpu_set_t outside_{};
  std::mutex mutex_;
  std::vector<Confined> confined_;  // empty when it is down
};

}  // namespace vmfork
