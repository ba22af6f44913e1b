#pragma once

#include <optional>

#include "testing/simulator/faults.hpp"
#include "testing/simulator/microvm.hpp"
#include "testing/simulator/vsock.hpp"

namespace vmfork::simulator {

// The one VM of this process: its configuration, and its life from boot or load on.
// Methods take request bodies that have passed the schema.
class Vmm {
 public:
  Vmm(EventLoop& loop, const Release& release, Faults& faults);

  bool hasStarted() const { return microvm_.has_value(); }
  bool isPaused() const { return microvm_ && microvm_->isPaused(); }
  // Whether a call was made that rules out loading a snapshot.
  bool isConfiguredForBoot() const { return isConfiguredForBoot_; }
  // As GET /vm/config gives it.
  const Value& config() const { return config_; }

  // `section` is a member of the configuration, such as "drives".
  void configure(const std::string& section, const Value& body);
  void redirectConsole(const std::string& path) { consolePath_ = path; }
  void boot();
  void load(const Value& body);

  void pause();
  void resume();
  void createSnapshot(const Value& body);
  void changeDrive(const Value& body);
  void changeBalloon(const Value& body);

 private:
  void checkSection(const std::string& section, const Value& body);
  void applyOverrides(const Value& body);
  void createMicrovm(const MemorySource& source, uint64_t clockNanoseconds);
  void openPmems();
  void startDevices();
  Microvm& microvm();

  EventLoop& loop_;
  const Release& release_;
  Faults& faults_;
  Value config_;
  bool isConfiguredForBoot_ = false;
  std::string consolePath_;
  Devices devices_;
  Vsock vsock_;
  std::optional<Microvm> microvm_;
};

// The member that names an item of a section, or nothing for a section that holds one item.
std::string_view idKeyOf(std::string_view section);

}  // namespace vmfork::simulator
