#include "testing/simulator/microvm.hpp"

#include <sys/random.h>

#include <chrono>
#include <cstring>

#include "testing/simulator/log.hpp"

namespace vmfork::simulator {
namespace {

// Both lie below the arena, about where they do on Firecracker.
constexpr uint64_t kGenerationIdOffset = 0xDFFF0;
constexpr uint64_t kStateOffset = 0x100000;

uint64_t hostNanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

Microvm::Microvm(EventLoop& loop, Devices& devices, const Options& options, const Release& release)
    : devices_(devices),
      cpuCount_(options.vcpus),
      hasBalloon_(options.memory.hasBalloon),
      clockOrigin_(hostNanoseconds() - options.clockNanoseconds),
      memory_(options.memory, release),
      console_(loop, options.consolePath, [this] { vcpus_.wake(); }) {
  // resume() marks the state's page dirty, which saves doing so at every step.
  auto* state = reinterpret_cast<probe::State*>(const_cast<std::byte*>(memory_.readable(kStateOffset)));
  vcpus_.start(cpuCount_, [this, state](uint32_t cpu) { return probe::step(*state, *this, cpu); });
}

void Microvm::writeGenerationId() {
  char id[16];
  check(::getrandom(id, sizeof id, 0), "getrandom");
  std::memcpy(memory_.writable(kGenerationIdOffset), id, sizeof id);
}

void Microvm::resume() {
  writableState();
  vcpus_.resume();
}

probe::State& Microvm::writableState() {
  return *reinterpret_cast<probe::State*>(memory_.writable(kStateOffset));
}

uint64_t Microvm::nanoseconds() const {
  return hostNanoseconds() - clockOrigin_;
}

const uint32_t* Microvm::readable(uint64_t offset) const {
  return reinterpret_cast<const uint32_t*>(memory_.readable(probe::kArenaFileOffset + offset));
}

uint32_t* Microvm::writable(uint64_t offset) {
  return reinterpret_cast<uint32_t*>(memory_.writable(probe::kArenaFileOffset + offset));
}

void Microvm::discard(uint64_t offset, uint64_t bytes) {
  memory_.discard(probe::kArenaFileOffset + offset, bytes);
}

void Microvm::reboot() {
  memory_.unmap();
  exitWith(0, "The guest reset its machine.");
}

}  // namespace vmfork::simulator
