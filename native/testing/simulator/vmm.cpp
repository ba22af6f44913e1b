#include "testing/simulator/vmm.hpp"

#include <fcntl.h>

#include <algorithm>

#include "testing/simulator/files.hpp"
#include "testing/simulator/refusal.hpp"
#include "testing/simulator/snapshot.hpp"

namespace vmfork::simulator {
namespace {

constexpr std::string_view kFirstConfig = R"({
  "balloon": null, "drives": [], "entropy": null, "network-interfaces": [], "pmem": [], "vsock": null,
  "cpu-config": null, "logger": null, "memory-hotplug": null, "metrics": null, "mmds-config": null,
  "boot-source": {"kernel_image_path": "", "initrd_path": null, "boot_args": null},
  "machine-config":
    {"vcpu_count": 1, "mem_size_mib": 128, "smt": false, "track_dirty_pages": false, "huge_pages": "None"}
})";

constexpr size_t kMaxBootArgsBytes = 2047;
constexpr uint64_t kMaxMemoryMiB = uint64_t{1} << 24;

Value* findItem(Value& config, std::string_view section, const Value& like) {
  const std::string_view key = idKeyOf(section);
  for (Value& item : slot(config, section).items) {
    if (at(item, key).text == at(like, key).text) return &item;
  }
  return nullptr;
}

void checkBootSource(const Value& source) {
  inContext("Boot source error: The kernel file cannot be opened",
            [&] { openFile(at(source, "kernel_image_path").text, O_RDONLY); });
  if (has(source, "initrd_path")) {
    inContext("Boot source error: The initrd file cannot be opened",
              [&] { openFile(at(source, "initrd_path").text, O_RDONLY); });
  }
  if (at(source, "boot_args").text.size() > kMaxBootArgsBytes) {
    throw Refusal("Boot source error: The kernel command line is invalid: it is too long");
  }
}

void checkMachine(const Value& machine) {
  const uint64_t vcpus = numberAt(machine, "vcpu_count");
  if (vcpus < 1 || vcpus > probe::kMaxCpus) {
    throw Refusal("Machine config error: The number of vCPUs must be from 1 to 32.");
  }
  if (const uint64_t mib = numberAt(machine, "mem_size_mib"); mib == 0 || mib > kMaxMemoryMiB) {
    throw Refusal("Machine config error: The memory size (MiB) is invalid.");
  }
  if (at(machine, "huge_pages").text != "None") throw Refusal("Huge pages are not simulated.");
}

}  // namespace

std::string_view idKeyOf(std::string_view section) {
  if (section == "drives") return "drive_id";
  if (section == "network-interfaces") return "iface_id";
  return section == "pmem" ? "id" : "";
}

Vmm::Vmm(EventLoop& loop, const Release& release, Faults& faults)
    : loop_(loop),
      release_(release),
      faults_(faults),
      config_(json::parse(kFirstConfig).value),
      vsock_(loop) {}

void Vmm::configure(const std::string& section, const Value& body) {
  isConfiguredForBoot_ = true;
  checkSection(section, body);
  if (idKeyOf(section).empty()) {
    put(config_, section, body);
  } else if (Value* earlier = findItem(config_, section, body)) {
    *earlier = body;
  } else {
    slot(config_, section).items.push_back(body);
  }
}

void Vmm::checkSection(const std::string& section, const Value& body) {
  if (section == "boot-source") checkBootSource(body);
  if (section == "machine-config") checkMachine(body);
  if (section == "vsock") inContext("Vsock config error", [&] { vsock_.bind(at(body, "uds_path").text); });
  if (section != "drives") return;
  if (has(body, "socket")) throw Refusal("Drives over vhost-user are not simulated.");
  const auto isOtherRoot = [&](const Value& drive) {
    return flagAt(drive, "is_root_device") && at(drive, "drive_id").text != at(body, "drive_id").text;
  };
  if (flagAt(body, "is_root_device") && std::ranges::any_of(at(config_, "drives").items, isOtherRoot)) {
    throw Refusal("Drive config error: A root block device already exists!");
  }
  inContext("Drive config error: Unable to create the virtio block device",
            [&] { devices_.openDrive(body); });
}

void Vmm::boot() {
  inContext("Start microvm error", [&] {
    faults_.enter("boot");
    const std::string& kernel = at(at(config_, "boot-source"), "kernel_image_path").text;
    if (kernel.empty()) throw Refusal("Cannot start microvm without kernel configuration.");
    if (readAt(openFile(kernel, O_RDONLY), 0, 4) != "\177ELF") {
      throw Refusal(
          "Cannot load kernel due to invalid memory configuration or invalid kernel image: "
          "Invalid Elf magic number");
    }
    openPmems();
    createMicrovm({}, 0);
    startDevices();
    microvm().announce();
    microvm().resume();
  });
}

void Vmm::load(const Value& body) {
  faults_.enter("load");
  VmState state = inContext("Failed to get snapshot state from file",
                            [&] { return readVmState(at(body, "snapshot_path").text); });
  if (state.snapshotVersion != release_.snapshotVersion()) {
    throw Refusal("Failed to get snapshot state from file: Invalid data version: " + state.snapshotVersion);
  }
  config_ = std::move(state.config);
  applyOverrides(body);

  const Value& backend = at(body, "mem_backend");
  const bool isUffd = at(backend, "backend_type").text == "Uffd";
  const Value& path = has(body, "mem_backend") ? at(backend, "backend_path") : at(body, "mem_file_path");
  inContext("Failed to load guest memory", [&] {
    if (isUffd && faults_.strikes("no-userfaultfd"))
      throw Refusal("Failed to UFFD object: " + osError(EPERM));
    createMicrovm({isUffd ? MemorySource::Kind::Uffd : MemorySource::Kind::File, path.text},
                  state.clockNanoseconds);
  });
  inContext("Failed to build microVM from snapshot: Failed to restore devices", [&] {
    for (const Value& drive : at(config_, "drives").items) devices_.openDrive(drive);
    openPmems();
    if (has(config_, "vsock")) vsock_.bind(at(at(config_, "vsock"), "uds_path").text);
  });
  startDevices();
  if (flagAt(body, "resume_vm")) microvm().resume();
}

void Vmm::applyOverrides(const Value& body) {
  const bool tracks = flagAt(body, "track_dirty_pages") || flagAt(body, "enable_diff_snapshots");
  slot(slot(config_, "machine-config"), "track_dirty_pages").text = tracks ? "true" : "false";
  for (const Value& tap : at(body, "network_overrides").items) {
    Value* interface = findItem(config_, "network-interfaces", tap);
    if (interface == nullptr) throw Refusal("Unknown Network Device.");
    put(*interface, "host_dev_name", at(tap, "host_dev_name"));
  }
  if (!has(body, "vsock_override")) return;
  if (!has(config_, "vsock")) throw Refusal("Unknown Vsock Device.");
  put(slot(config_, "vsock"), "uds_path", at(at(body, "vsock_override"), "uds_path"));
}

void Vmm::createMicrovm(const MemorySource& source, uint64_t clockNanoseconds) {
  const Value& machine = at(config_, "machine-config");
  const Microvm::Options options{
      .memory = {.bytes = numberAt(machine, "mem_size_mib") << 20,
                 .tracksDirtyPages = flagAt(machine, "track_dirty_pages"),
                 .hasBalloon = has(config_, "balloon"),
                 .source = source},
      .vcpus = static_cast<uint32_t>(numberAt(machine, "vcpu_count")),
      .clockNanoseconds = clockNanoseconds,
      .consolePath = consolePath_,
  };
  if (options.memory.bytes < probe::kArenaFileOffset)
    throw Refusal("The kernel does not fit in guest memory.");
  microvm_.emplace(loop_, devices_, options, release_);
}

void Vmm::openPmems() {
  for (const Value& pmem : at(config_, "pmem").items) devices_.openPmem(pmem);
}

void Vmm::startDevices() {
  if (release_.isAtLeast(8)) microvm().writeGenerationId();
  vsock_.start();
}

void Vmm::pause() {
  faults_.enter("pause");
  microvm().pause();
}

void Vmm::resume() {
  faults_.enter("resume");
  microvm().resume();
}

void Vmm::createSnapshot(const Value& body) {
  GuestMemory& memory = microvm().memory();
  const bool isDiff = at(body, "snapshot_type").text == "Diff";
  if (isDiff && !memory.tracksDirtyPages() && !release_.isAtLeast(13)) {
    throw Refusal("Diff snapshots are not allowed on uVMs with dirty page tracking disabled.");
  }
  inContext("Create snapshot error", [&] {
    faults_.enter("create");
    devices_.syncDrives();
    if (!isPaused())
      throw Refusal(
          "Cannot save the microVM state: Operation not allowed: save/restore unavailable while running");
    vsock_.reset();
    const std::string& memoryPath = at(body, "mem_file_path").text;
    const bool willFail = ::access(memoryPath.c_str(), F_OK) != 0 && errno == ENOTDIR;
    if (!willFail || !faults_.strikes("no-vmstate-on-enotdir")) {
      writeVmState(at(body, "snapshot_path").text,
                   {release_.snapshotVersion(), microvm().nanoseconds(), config_});
    }
    writeMemoryFile({memoryPath, isDiff, isDiff || release_.isAtLeast(8)}, memory, faults_);
  });
}

void Vmm::changeDrive(const Value& body) {
  inContext("Drive config error: Unable to patch the block device", [&] {
    faults_.enter("drive");
    Value* drive = findItem(config_, "drives", body);
    if (drive == nullptr) throw Refusal("Device not found");
    Value changed = *drive;
    for (const char* name : {"path_on_host", "rate_limiter"}) {
      if (has(body, name)) put(changed, name, at(body, name));
    }
    if (has(body, "path_on_host")) devices_.openDrive(changed);
    *drive = std::move(changed);
  });
}

void Vmm::changeBalloon(const Value& body) {
  if (!has(config_, "balloon")) throw Refusal("Balloon config error: No balloon device found.");
  put(slot(config_, "balloon"), "amount_mib", at(body, "amount_mib"));
}

Microvm& Vmm::microvm() {
  if (!microvm_) throw Refusal("The requested operation is not supported before starting the microVM.");
  return *microvm_;
}

}  // namespace vmfork::simulator
