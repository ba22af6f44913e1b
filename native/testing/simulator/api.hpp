#pragma once

#include "testing/simulator/http.hpp"
#include "testing/simulator/vmm.hpp"

namespace vmfork::simulator {

// Firecracker's routes: which exist, what they take, and when they are allowed.
class Api {
 public:
  Api(Vmm& vmm, const Release& release, std::string id) : vmm_(vmm), release_(release), id_(std::move(id)) {}

  Response answer(const Request& request);

 private:
  Response get(const Request& request) const;
  Response put(const Request& request);
  Response patch(const Request& request);
  Response load(const Value& body);
  void act(const std::string& action);

  // Reads the body of a request whose path may end in the id of a device.
  Value readDevice(const Request& request, std::string_view section, std::string_view shape) const;
  void requireStarted(bool started) const;

  Vmm& vmm_;
  const Release& release_;
  std::string id_;
};

}  // namespace vmfork::simulator
