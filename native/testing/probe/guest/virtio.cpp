#include "testing/probe/guest/virtio.hpp"

#include "testing/probe/guest/chipset.hpp"
#include "testing/probe/guest/entry.hpp"

namespace vmfork::probe {
namespace {

// Registers of the virtio-mmio transport.
constexpr uint64_t kDeviceId = 0x08;
constexpr uint64_t kDriverFeatures = 0x20;
constexpr uint64_t kDriverFeaturesPage = 0x24;
constexpr uint64_t kQueueSelect = 0x30;
constexpr uint64_t kQueueMaxSize = 0x34;
constexpr uint64_t kQueueSize = 0x38;
constexpr uint64_t kQueueReady = 0x44;
constexpr uint64_t kQueueNotify = 0x50;
constexpr uint64_t kStatus = 0x70;
constexpr uint64_t kQueueDescriptors = 0x80;
constexpr uint64_t kQueueAvailable = 0x90;
constexpr uint64_t kQueueUsed = 0xA0;
constexpr uint64_t kConfig = 0x100;

constexpr uint32_t kAcknowledged = 1;
constexpr uint32_t kHasDriver = kAcknowledged | 2;
constexpr uint32_t kFeaturesAgreed = kHasDriver | 8;
constexpr uint32_t kDriverReady = kFeaturesAgreed | 4;

constexpr uint16_t kHasNext = 1;
constexpr uint16_t kDeviceWrites = 2;
constexpr uint32_t kMaxQueues = 5;

// Finds the next "@0x<address>", as in virtio_mmio.device=4K@0xc0001000:5. Gives zero at the end.
uint64_t nextDeviceAddress(const char*& text) {
  while (text[0] != '\0' && !(text[0] == '@' && text[1] == '0' && text[2] == 'x')) ++text;
  if (*text == '\0') return 0;
  uint64_t address = 0;
  for (text += 3; *text != ':' && *text != '\0'; ++text) {
    address = address * 16 + (*text <= '9' ? *text - '0' : *text - 'a' + 10);
  }
  return address;
}

}  // namespace

bool VirtioDevice::attach(const char* commandLine, uint32_t type, uint32_t nth) {
  if (base_ != 0) return true;
  do {
    base_ = nextDeviceAddress(commandLine);
  } while (base_ != 0 && (reg(kDeviceId) != type || nth-- > 0));
  if (base_ == 0) return false;
  for (++commandLine; *commandLine >= '0' && *commandLine <= '9'; ++commandLine) {
    line_ = line_ * 10 + (*commandLine - '0');
  }
  start();
  return true;
}

void VirtioDevice::start() {
  reg(kStatus) = kAcknowledged;
  reg(kStatus) = kHasDriver;
  reg(kDriverFeaturesPage) = 1;
  reg(kDriverFeatures) = 1;  // VIRTIO_F_VERSION_1
  reg(kStatus) = kFeaturesAgreed;
  // Firecracker activates the device only when all of its queues are ready, used or not.
  for (uint32_t index = 0; index < kMaxQueues; ++index) {
    reg(kQueueSelect) = index;
    if (reg(kQueueMaxSize) == 0) break;
    const Queue& queue = index == 0 ? queue_ : spare_;
    reg(kQueueSize) = kQueueLength;
    reg(kQueueDescriptors) = static_cast<uint32_t>(addressOf(&queue.descriptors));
    reg(kQueueAvailable) = static_cast<uint32_t>(addressOf(&queue.available));
    reg(kQueueUsed) = static_cast<uint32_t>(addressOf(&queue.used));
    reg(kQueueReady) = 1;
  }
  reg(kStatus) = kDriverReady;
}

void VirtioDevice::request(std::initializer_list<Buffer> buffers, Wait wait) {
  const bool halts = wait == Wait::Halt && openInterruptLine(line_);
  uint16_t next = 0;
  for (const Buffer& buffer : buffers) {
    auto& descriptor = queue_.descriptors[next++];
    const int flags =
        (next < buffers.size() ? kHasNext : 0) | (buffer.isForDeviceToWrite ? kDeviceWrites : 0);
    descriptor = {addressOf(buffer.start), buffer.bytes, static_cast<uint16_t>(flags), next};
  }
  const uint16_t submitted = __atomic_add_fetch(&queue_.available.index, 1, __ATOMIC_SEQ_CST);
  reg(kQueueNotify) = 0;
  for (uint32_t seen = wakeCount; __atomic_load_n(&queue_.used.index, __ATOMIC_ACQUIRE) != submitted;
       seen = wakeCount) {
    halts ? haltUnlessWoken(seen) : __builtin_ia32_pause();
  }
}

uint32_t VirtioDevice::readConfig(uint64_t offset) const {
  return reg(kConfig + offset);
}

volatile uint32_t& VirtioDevice::reg(uint64_t offset) const {
  return *physical<volatile uint32_t>(base_ + offset);
}

}  // namespace vmfork::probe
