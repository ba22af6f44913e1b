#pragma once

#include "testing/simulator/document.hpp"
#include "testing/simulator/faults.hpp"
#include "testing/simulator/guest-memory.hpp"

// The two files of a snapshot.
namespace vmfork::simulator {

// All of a VM that is not in its memory.
struct VmState {
  std::string snapshotVersion;
  uint64_t clockNanoseconds = 0;
  Value config;
};

void writeVmState(const std::string& path, const VmState& state);
VmState readVmState(const std::string& path);

struct MemoryFileRequest {
  std::string path;
  bool isDiff;
  bool forgetsDirtyPages;
};

void writeMemoryFile(const MemoryFileRequest& request, GuestMemory& memory, Faults& faults);

}  // namespace vmfork::simulator
