#include "testing/probe/loop.hpp"

namespace vmfork::probe {
namespace {

// The host may pause the guest the moment it has a reply. The writer's clock therefore restarts
// before the last byte goes out, or that pause could be missed.
void sendOutput(State& state, Machine& machine) {
  const size_t unsent = state.outbox.unsent();
  if (unsent == 1) state.writer.openGap(machine);
  state.outbox.send(machine, unsent == 1 ? 1 : unsent - 1);
}

void parseInput(State& state, Machine& machine) {
  if (state.inbox.parse()) {
    state.progress.active = true;
    state.progress.startedAt = machine.nanoseconds();
  } else {
    state.writer.openGap(machine);
  }
}

}  // namespace

void announce(State& state) {
  state.outbox.putText("probe ready\n");
}

Activity step(State& state, Machine& machine, uint32_t cpu) {
  if (cpu != 0) return state.writer.step(machine, cpu);
  if (state.outbox.unsent() > 0) {
    sendOutput(state, machine);
  } else if (state.progress.active) {
    return advanceCommand(state, machine);
  } else if (!state.inbox.isEmpty()) {
    parseInput(state, machine);
  } else if (machine.hasInput()) {
    state.writer.closeGap(machine);
    state.inbox.receive(machine);
  } else {
    return state.writer.step(machine, cpu);
  }
  return Activity::Busy;
}

}  // namespace vmfork::probe
