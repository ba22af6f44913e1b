#pragma once

#include <map>
#include <string>

#include "agent/helper.hpp"
#include "agent/wire.hpp"
#include "os/descriptor.hpp"

namespace vmfork::agent {

// The files and sockets that a session has open, under numbers that the host chose.
class Handles {
 public:
  // Each of these opens the request's handle, and is followed by a read or write of it.
  void addFile(const Request& request, Descriptor file, const std::string& name);
  // Writes gather in `spool`, and replace the file's contents only at their end.
  void addSpooledFile(const Request& request, Descriptor spool, Descriptor file, const std::string& name);
  void addText(const Request& request, std::string_view text);
  void addHelper(const Request& request, const HelperWork& work, int directory = -1);
  // Connects to a port of the guest's own.
  Answer connect(Request& request);

  // A file closes when it is read to its end, or written with `end`. A socket closes only on request.
  Answer read(Request& request);
  Answer write(Request& request);
  Reply close(const Request& request);
  void closeAll() { open_.clear(); }

 private:
  struct Handle {
    Descriptor descriptor;
    std::string name;
    bool isSocket = false;
    // The file that `descriptor` is the spool of, if any.
    Descriptor destination{};
    // That of the helper whose output `descriptor` is, if any.
    Descriptor status{};
    // What a file that is written gets at its end.
    Variables metadata{};
  };

  Handle& find(const Request& request);

  std::map<uint64_t, Handle> open_;
};

}  // namespace vmfork::agent
