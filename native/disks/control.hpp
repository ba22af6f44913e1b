#pragma once

#include "disks/drive.hpp"
#include "disks/table.hpp"
#include "os/messages.hpp"

namespace vmfork::disks {

void sendFailure(int socket, const char* kind, uint64_t id, const Error& error) noexcept;

// The server's end of its socket to the library. lib/disks/server.ts describes the messages.
class Control {
 public:
  Control(int socket, std::string directory) : socket_(socket), directory_(std::move(directory)) {}

  const Table<Drive>& drives() const { return drives_; }

  // Answers request 0, which nobody sends, with the mount's descriptor number and the flags.
  void greet(int mount) const;
  // For a failure that a guest has met.
  void complain(uint64_t drive, const Error& error) const { sendFailure(socket_, "fault", drive, error); }
  // Returns once the library has gone.
  void serve();

 private:
  struct Answer {
    uint64_t value = 0;
    LayerPtr layer;
  };

  void answer(Message& message);
  std::vector<LayerPtr> layersIn(Message& message, std::span<const uint64_t> partials);
  std::shared_ptr<LayerFetcher> fetcherFor(uint64_t id, std::shared_ptr<const File> presence, uint32_t slots);
  Answer perform(const std::string& operation, const std::vector<uint64_t>& numbers, Message& message);

  const int socket_;
  const std::string directory_;
  SealFlags flags_;
  LayerCache layers_;
  Table<Outcome::Listener> fetches_;
  std::atomic<uint64_t> lastFetch_ = 0;
  Table<Stack> stacks_;
  Table<Drive> drives_;
  // A request may wait for its drive or the host's disk, and must hold up no other.
  TaskPool requests_{"vmfork-control", 256};
};

}  // namespace vmfork::disks
