#pragma once

#include "testing/probe/pattern.hpp"
#include "testing/probe/serial.hpp"
#include "testing/probe/writer.hpp"

namespace vmfork::probe {

// How far the current command has come.
struct Progress {
  bool active;
  uint64_t done;  // in the command's own unit
  uint32_t part;  // the pages that are done of a script's step
  uint64_t startedAt;
  Checksum checksum;
};

// Everything that the probe remembers. It lives in guest memory, and starts as zeros.
struct State {
  Progress progress;
  Inbox inbox;
  Outbox outbox;
  Writer writer;
};

static_assert(sizeof(State) <= kPageBytes);

// Does about a page of the current request's work. At the end it queues the reply and clears the progress.
Activity advanceCommand(State& state, Machine& machine);

}  // namespace vmfork::probe
