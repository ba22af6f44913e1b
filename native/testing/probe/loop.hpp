#pragma once

#include "testing/probe/commands.hpp"

namespace vmfork::probe {

// Queues the banner of a guest that has just booted.
void announce(State& state);

// Does one small piece of a vCPU's work. Between two steps, guest memory alone describes the probe.
Activity step(State& state, Machine& machine, uint32_t cpu);

}  // namespace vmfork::probe
