#include "testing/simulator/vcpus.hpp"

#include <pthread.h>

#include <thread>

#include "testing/simulator/log.hpp"
#include "testing/simulator/refusal.hpp"

namespace vmfork::simulator {

void Vcpus::start(uint32_t count, Step step) {
  step_ = std::move(step);
  for (uint32_t cpu = 0; cpu < count; ++cpu) {
    std::thread([this, cpu] {
      ::pthread_setname_np(::pthread_self(), ("fc_vcpu " + std::to_string(cpu)).c_str());
      try {
        run(cpu);
      } catch (const std::exception& error) {
        exitWith(kExitFailure, error.what());
      }
    }).detach();
  }
}

void Vcpus::pause() {
  std::unique_lock lock(mutex_);
  isPaused_ = true;
  if (allStopped_.wait_for(lock, std::chrono::seconds(30), [this] { return stepping_ == 0; })) return;
  lock.unlock();
  resume();
  throw Refusal("Failed to message the vCPUs.");
}

void Vcpus::resume() {
  isPaused_ = false;
  wake();
}

void Vcpus::wake() {
  {
    const std::lock_guard lock(mutex_);
    ++wakes_;
  }
  woken_.notify_all();
}

void Vcpus::run(uint32_t cpu) {
  std::unique_lock lock(mutex_);
  for (uint64_t seen = 0;;) {
    woken_.wait(lock, [&] { return !isPaused_ && wakes_ != seen; });
    ++stepping_;
    lock.unlock();
    do {
      seen = wakes_;
    } while (!isPaused_ && step_(cpu) == probe::Activity::Busy);
    lock.lock();
    if (--stepping_ == 0) allStopped_.notify_one();
  }
}

}  // namespace vmfork::simulator
