#include "agent/handles.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <array>

#include "agent/metadata.hpp"
#include "agent/overwrite.hpp"
#include "agent/system.hpp"

namespace vmfork::agent {
namespace {

// A server that binds "localhost" or the hostname listens on one of these. The 0 stands for ::1.
constexpr std::array<uint32_t, 3> kLocalAddresses{INADDR_LOOPBACK, 0, 0x7f000101};

// A kernel without IPv6 gives no socket for it.
Descriptor openSocket(size_t choice) {
  const bool isIpv6 = kLocalAddresses.at(choice) == 0;
  Descriptor fresh(socket(isIpv6 ? AF_INET6 : AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!fresh && !isIpv6) throw systemError("socket", "localhost");
  const int enabled = 1;
  setsockopt(fresh.get(), IPPROTO_TCP, TCP_NODELAY, &enabled, sizeof enabled);
  return fresh;
}

// Gives 0 or an errno.
int connectLocally(const Descriptor& socket, size_t choice, uint16_t port) {
  const auto to = [&](const auto& address) {
    const int result = connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address);
    return result == 0 || errno == EISCONN ? 0 : errno;
  };
  const uint32_t ipv4 = kLocalAddresses.at(choice);
  return ipv4 == 0 ? to(sockaddr_in6{AF_INET6, htons(port), 0, in6addr_loopback, 0})
                   : to(sockaddr_in{AF_INET, htons(port), {htonl(ipv4)}, {}});
}

}  // namespace

Handles::Handle& Handles::find(const Request& request) {
  const auto found = open_.find(request.number("handle"));
  if (found == open_.end()) throw Error("CLOSED", "this file or connection is closed.");
  return found->second;
}

void Handles::addFile(const Request& request, Descriptor file, const std::string& name) {
  open_[request.number("handle")] = {
      .descriptor = std::move(file), .name = name, .metadata = request.variables("metadata")};
}

void Handles::addSpooledFile(const Request& request, Descriptor spool, Descriptor file,
                             const std::string& name) {
  open_[request.number("handle")] = {.descriptor = std::move(spool),
                                     .name = name,
                                     .destination = std::move(file),
                                     .metadata = request.variables("metadata")};
}

void Handles::addText(const Request& request, std::string_view text) {
  Descriptor file(check(memfd_create("list", MFD_CLOEXEC), "memfd_create"));
  writeAll(file.get(), text, "a list");
  check(lseek(file.get(), 0, SEEK_SET), "lseek");
  addFile(request, std::move(file), "a list");
}

void Handles::addHelper(const Request& request, const HelperWork& work, int directory) {
  Helper helper = startHelper(work, directory);
  open_[request.number("handle")] = {.descriptor = std::move(helper.output),
                                     .name = "a helper's output",
                                     .status = std::move(helper.status)};
}

Answer Handles::connect(Request& request) {
  const auto port = static_cast<uint16_t>(request.number("port", UINT16_MAX));
  // It counts the addresses that were begun.
  uint64_t& tried = request.progress;
  for (bool isNext = tried == 0;; isNext = true) {
    if (isNext) {
      open_[request.number("handle")] = {openSocket(tried++), "localhost:" + std::to_string(port), true};
    }
    const Handle& handle = find(request);
    const int failure = connectLocally(handle.descriptor, tried - 1, port);
    if (failure == 0) return Reply{};
    if (failure == EINPROGRESS || failure == EALREADY) {
      request.waitsFor = {.fd = handle.descriptor.get(), .events = POLLOUT, .revents = 0};
      return std::nullopt;
    }
    if (tried == kLocalAddresses.size()) throw systemError("connect", handle.name, failure);
  }
}

Answer Handles::read(Request& request) {
  const Handle& handle = find(request);
  const int fd = handle.descriptor.get();
  Reply reply;
  // A file is read on to its end, which saves small ones a round trip.
  do {
    const auto bytes = readSome(fd, kMaxBodyBytes - reply.body.size(), handle.name);
    if (!bytes) break;
    if (bytes->empty()) {
      // What a helper wrote before it failed goes first.
      if (handle.status && !reply.body.empty()) break;
      if (handle.status) checkHelper(handle.status);
      if (!handle.isSocket) close(request);
      reply.fields.flag("end", true);
      return reply;
    }
    reply.body += *bytes;
  } while (!handle.isSocket && reply.body.size() < kMaxBodyBytes);
  if (!reply.body.empty()) return reply;
  request.waitsFor = {.fd = fd, .events = POLLIN, .revents = 0};
  return std::nullopt;
}

Answer Handles::write(Request& request) {
  const Handle& handle = find(request);
  if (!request.writeBodyTo(handle.descriptor.get(), handle.name)) return std::nullopt;
  Reply reply;
  if (!request.flag("end")) return reply;
  reply.fields.text("path", handle.name);
  if (handle.isSocket) {
    shutdown(handle.descriptor.get(), SHUT_WR);
  } else {
    replaceMetadata(handle.destination ? handle.destination : handle.descriptor, handle.metadata, handle.name,
                    [&] {
                      if (handle.destination) overwrite(handle.destination, handle.descriptor, handle.name);
                    });
    close(request);
  }
  return reply;
}

Reply Handles::close(const Request& request) {
  open_.erase(request.number("handle"));
  return {};
}

}  // namespace vmfork::agent
