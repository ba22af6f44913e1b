#include "agent/handles.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "agent/overwrite.hpp"
#include "agent/system.hpp"

namespace vmfork::agent {

Handles::Handle& Handles::find(const Request& request) {
  const auto found = open_.find(request.number("handle"));
  if (found == open_.end()) throw Error("CLOSED", "this file or connection is closed.");
  return found->second;
}

void Handles::addFile(const Request& request, Descriptor file, const std::string& name) {
  open_[request.number("handle")] = {.descriptor = std::move(file), .name = name};
}

void Handles::addSpooledFile(const Request& request, Descriptor spool, Descriptor file,
                             const std::string& name) {
  open_[request.number("handle")] = {
      .descriptor = std::move(spool), .name = name, .destination = std::move(file)};
}

void Handles::addText(const Request& request, std::string_view text) {
  Descriptor file(check(memfd_create("list", MFD_CLOEXEC), "memfd_create"));
  writeAll(file.get(), text, "a list");
  check(lseek(file.get(), 0, SEEK_SET), "lseek");
  addFile(request, std::move(file), "a list");
}

Answer Handles::connect(Request& request) {
  const auto port = static_cast<uint16_t>(request.number("port", UINT16_MAX));
  if (request.progress++ == 0) {
    Descriptor fresh(check(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "socket"));
    const int enabled = 1;
    setsockopt(fresh.get(), IPPROTO_TCP, TCP_NODELAY, &enabled, sizeof enabled);
    open_[request.number("handle")] = {std::move(fresh), "127.0.0.1:" + std::to_string(port), true};
  }
  const Handle& handle = find(request);
  const int fd = handle.descriptor.get();
  const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
  if (::connect(fd, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0) return Reply{};
  if (errno == EISCONN) return Reply{};
  if (errno != EINPROGRESS && errno != EALREADY) throw systemError("connect", handle.name);
  request.waitsFor = {.fd = fd, .events = POLLOUT, .revents = 0};
  return std::nullopt;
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
    if (handle.destination) overwrite(handle.destination, handle.descriptor, handle.name);
    close(request);
  }
  return reply;
}

Reply Handles::close(const Request& request) {
  open_.erase(request.number("handle"));
  return {};
}

}  // namespace vmfork::agent
