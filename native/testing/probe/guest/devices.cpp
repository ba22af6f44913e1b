#include "testing/probe/guest/devices.hpp"

namespace vmfork::probe {
namespace {

constexpr uint32_t kDiskType = 2;
constexpr uint32_t kBalloonType = 5;
constexpr uint64_t kSectorBytes = 512;

}  // namespace

bool Balloon::attach(const char* commandLine) {
  return device_.attach(commandLine, kBalloonType, 0);
}

void Balloon::inflate(uint64_t address, uint64_t bytes) {
  const auto count = static_cast<uint32_t>(bytes / kPageBytes);
  for (uint32_t index = 0; index < count; ++index) {
    pageNumbers_[index] = static_cast<uint32_t>(address / kPageBytes) + index;
  }
  device_.request({{pageNumbers_, count * 4, false}}, Wait::Poll);
}

bool Disk::attach(const char* commandLine, uint32_t nth) {
  return device_.attach(commandLine, kDiskType, nth);
}

uint64_t Disk::bytes() const {
  return (uint64_t{device_.readConfig(4)} << 32 | device_.readConfig(0)) * kSectorBytes;
}

bool Disk::transfer(Transfer direction, uint64_t offset, uint32_t* words, uint32_t bytes, Wait wait) {
  const bool reads = direction == Transfer::FromDisk;
  const volatile uint64_t typeAndSector[2] = {reads ? 0U : 1U, offset / kSectorBytes};
  volatile uint8_t status = 1;
  device_.request({{typeAndSector, sizeof typeAndSector, false}, {words, bytes, reads}, {&status, 1, true}},
                  wait);
  return status == 0;
}

}  // namespace vmfork::probe
