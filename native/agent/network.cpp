#include "agent/network.hpp"

#include <arpa/inet.h>
#include <net/if.h>
#include <net/route.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <cstring>

#include "agent/system.hpp"

namespace vmfork::agent {
namespace {

sockaddr toSocketAddress(uint32_t address) {
  const sockaddr_in internet{.sin_family = AF_INET, .sin_port = 0, .sin_addr = {address}, .sin_zero = {}};
  sockaddr generic{};
  std::memcpy(&generic, &internet, sizeof internet);
  return generic;
}

class Interface {
 public:
  explicit Interface(const char* name)
      : name_(name), socket_(check(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0), "socket", name)) {
    name_.copy(request_.ifr_name, IFNAMSIZ - 1);
  }

  void bringUp() {
    control(SIOCGIFFLAGS, &request_);
    request_.ifr_flags |= IFF_UP;
    control(SIOCSIFFLAGS, &request_);
  }

  void setAddress(unsigned long which, uint32_t address) {
    request_.ifr_addr = toSocketAddress(address);
    control(which, &request_);
  }

  void setGateway(uint32_t gateway) {
    rtentry route{};
    route.rt_dst = route.rt_genmask = toSocketAddress(INADDR_ANY);
    route.rt_dev = name_.data();
    // There may be none to delete.
    ioctl(socket_.get(), SIOCDELRT, &route);
    if (gateway == 0) return;
    route.rt_gateway = toSocketAddress(gateway);
    route.rt_flags = RTF_UP | RTF_GATEWAY;
    control(SIOCADDRT, &route);
  }

 private:
  void control(unsigned long operation, void* argument) {
    check(ioctl(socket_.get(), operation, argument), "ioctl", name_.c_str());
  }

  std::string name_;
  Descriptor socket_;
  ifreq request_{};
};

}  // namespace

uint32_t parseIpv4(const std::string& text) {
  in_addr address{};
  if (inet_pton(AF_INET, text.c_str(), &address) != 1) throw systemError("inet_pton", text, EINVAL);
  return address.s_addr;
}

void bringUpLoopback() {
  Interface("lo").bringUp();
}

void configureEthernet(const Ipv4Settings& settings) {
  Interface ethernet("eth0");
  ethernet.setAddress(SIOCSIFADDR, settings.address);
  ethernet.setAddress(SIOCSIFNETMASK, htonl(static_cast<uint32_t>(~uint64_t{0} << (32 - settings.prefix))));
  ethernet.bringUp();
  ethernet.setGateway(settings.gateway);
}

}  // namespace vmfork::agent
