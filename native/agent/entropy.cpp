#include "agent/entropy.hpp"

#include <fcntl.h>
#include <linux/random.h>
#include <sys/ioctl.h>

#include <array>

#include "agent/system.hpp"

namespace vmfork::agent {

void reseed(std::string_view entropy) {
  // The layout of rand_pool_info, whose last member has no length.
  struct {
    int bits = 0;
    int bytes = 0;
    std::array<char, 512> data{};
  } pool;
  pool.bytes = static_cast<int>(entropy.copy(pool.data.data(), pool.data.size()));
  pool.bits = pool.bytes * 8;
  const Descriptor device = openFile("/dev/urandom", O_WRONLY);
  check(ioctl(device.get(), RNDADDENTROPY, &pool), "ioctl", "/dev/urandom");
  // Otherwise the generator would keep the key that all siblings share for up to a minute.
  check(ioctl(device.get(), RNDRESEEDCRNG), "ioctl", "/dev/urandom");
}

void reseedFromDevice() {
  // Far more than the drivers hold ready, which all siblings would get.
  constexpr size_t kBytes = 512;
  const Descriptor device = openFile("/dev/hwrng", O_RDONLY);
  reseed(readSome(device.get(), kBytes, "/dev/hwrng").value_or(""));
}

}  // namespace vmfork::agent
