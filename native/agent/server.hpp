#pragma once

#include <list>
#include <string>

#include "agent/session.hpp"

namespace vmfork::agent {

Descriptor listenOnVsock();
Descriptor listenOnPath(const std::string& path);

// The agent's event loop. It has one thread, and serves one client at a time.
class Server {
 public:
  Server(OperatingSystem& os, Descriptor listener);

  // Returns only in a host process, once that is told to end.
  void run();

 private:
  struct Connection {
    Descriptor socket;
    std::string received{};
    std::string unsent{};
    bool greeted = false;
  };

  Waits waitForEvents();
  bool handleSignals();
  void accept();
  void receive(Connection& connection);
  void greet(Connection& connection, const Request& hello);
  static void send(Connection& connection);

  Descriptor listener_;
  Descriptor signals_;
  Commands commands_;
  Session session_;
  // Oldest first. At most one is greeted.
  std::list<Connection> connections_;
};

}  // namespace vmfork::agent
