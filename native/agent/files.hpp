#pragma once

#include "agent/handles.hpp"
#include "agent/operating-system.hpp"

namespace vmfork::agent {

// One request about a path. Its user decides where relative paths start, and who owns new files.
class FileRequest {
 public:
  FileRequest(const OperatingSystem& os, const Request& request);

  void openForReading(Handles& handles) const;
  void openForWriting(Handles& handles) const;
  // A line of JSON for each entry.
  std::string list() const;
  Reply info() const;
  Reply makeDirectory() const;
  Reply rename() const;
  Reply remove() const;

 private:
  const OperatingSystem& os_;
  const Request& request_;
  Account account_;
  std::string path_;
};

}  // namespace vmfork::agent
