#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "os/descriptor.hpp"
#include "os/threads.hpp"

namespace vmfork {

struct ApiReply {
  int status = 0;
  std::string body;
};

// Takes the first reply off the front of `received`, if all of it is there. Throws for anything but HTTP.
std::optional<ApiReply> takeReply(std::string& received);

// HTTP as Firecracker speaks it, with requests that come encoded. One thread uses it at a time.
class ApiConnection {
 public:
  // Waits end early once `isStopping` is set.
  ApiConnection(Descriptor socket, const Cancelled& isStopping)
      : socket_(std::move(socket)), isStopping_(isStopping) {}

  int fd() const { return socket_.get(); }

  // Sends the requests at once. They run in order, and one that fails does not stop the rest.
  // If their replies are late or unreadable they may still run, so `undo` is then sent behind them.
  std::vector<ApiReply> exchange(std::span<const std::string> requests, Clock::duration timeout,
                                 const std::string& undo = "");
  // Any thread may call this. It fails the exchange under way, and all later ones.
  void shutDown() const;

 private:
  void queue(const std::string& request);
  std::vector<ApiReply> collectReplies(Clock::time_point deadline);
  void send();
  void receive();

  const Descriptor socket_;
  const Cancelled& isStopping_;
  std::string unsent_;
  std::string received_;
  size_t owedReplies_ = 0;
};

}  // namespace vmfork
