#pragma once

#include "agent/handles.hpp"
#include "agent/operating-system.hpp"

namespace vmfork::agent {

// One request about a path. Its user owns new files. One that it names also limits access, unless `onlyOwns`.
class FileRequest {
 public:
  FileRequest(const OperatingSystem& os, const Request& request);

  void openForReading(Handles& handles) const;
  void openForWriting(Handles& handles) const;
  void watch(Handles& handles) const;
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
  Accounts accounts_;
  ActingAs acting_;
};

}  // namespace vmfork::agent
