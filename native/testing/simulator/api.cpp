#include "testing/simulator/api.hpp"

#include <algorithm>

#include "testing/simulator/log.hpp"
#include "testing/simulator/refusal.hpp"
#include "testing/simulator/schema.hpp"

namespace vmfork::simulator {
namespace {

Response refusalOf(const std::string& message) {
  log(Level::Error, "Received Error. Status code: 400 Bad Request. Message: " + message);
  return {400, R"({"fault_message":)" + quoted(message) + '}'};
}

// "/drives/root" is in the section "drives".
std::string sectionOf(const std::string& path) {
  return path.starts_with('/') ? path.substr(1, path.find('/', 1) - 1) : "";
}

Refusal unknownRoute(const Request& request) {
  return Refusal{"Invalid request method and/or path: " + request.method + ' ' + sectionOf(request.path) +
                 ". It may exist in Firecracker without being simulated."};
}

}  // namespace

Response Api::answer(const Request& request) {
  log(Level::Info, "The API server received " + request.method + ' ' + request.path + ' ' + request.body);
  try {
    if (request.method == "DELETE") throw unknownRoute(request);
    const bool isGet = request.method == "GET";
    if (isGet && !request.body.empty()) throw Refusal("GET request cannot have a body.");
    if (isGet) return get(request);
    if (request.body.empty()) throw Refusal("Empty " + request.method + " request.");
    return request.method == "PUT" ? put(request) : patch(request);
  } catch (const std::exception& error) {
    return refusalOf(error.what());
  }
}

Response Api::get(const Request& request) const {
  const std::string& path = request.path;
  const std::string version = quoted(release_.text());
  if (path == "/") {
    const char* state = !vmm_.hasStarted() ? "Not started" : vmm_.isPaused() ? "Paused" : "Running";
    return {200, R"({"id":)" + quoted(id_) + R"(,"state":)" + quoted(state) + R"(,"vmm_version":)" + version +
                     R"(,"app_name":"Firecracker"})"};
  }
  if (path == "/version") return {200, R"({"firecracker_version":)" + version + '}'};
  if (path == "/vm/config") return {200, toText(vmm_.config())};
  if (path != "/machine-config" && path != "/balloon") throw unknownRoute(request);
  if (!has(vmm_.config(), path.substr(1))) throw Refusal("Balloon config error: No balloon device found.");
  return {200, toText(at(vmm_.config(), path.substr(1)))};
}

Response Api::put(const Request& request) {
  const auto body = [&](std::string_view shape) { return readBody(request.body, shape, release_); };
  const std::string section = sectionOf(request.path);
  if ((section == "pmem" || section == "serial") && !release_.isAtLeast(14)) throw unknownRoute(request);
  constexpr std::string_view kSections[] = {"balloon",        "boot-source",        "drives", "entropy",
                                            "machine-config", "network-interfaces", "pmem",   "vsock"};
  if (request.path == "/snapshot/load") return load(body("load"));
  if (request.path == "/snapshot/create") {
    vmm_.createSnapshot(body("create"));
  } else if (request.path == "/actions") {
    act(at(body("action"), "action_type").text);
  } else if (request.path == "/serial") {
    requireStarted(false);
    vmm_.redirectConsole(at(body("serial"), "serial_out_path").text);
  } else if (request.path == "/logger") {
    requireStarted(false);
    const Value logger = body("logger");
    if (has(logger, "level")) setLogLevel(at(logger, "level").text);
    if (has(logger, "log_path")) setLogFile(at(logger, "log_path").text);
  } else if (std::ranges::count(kSections, section) == 1) {
    Value device = readDevice(request, section, section);
    requireStarted(false);
    const auto dropped =
        std::erase_if(device.items, [](const Value& item) { return item.key == "vsock_id"; });
    vmm_.configure(section, device);
    return {.isDeprecated = dropped > 0};
  } else {
    throw unknownRoute(request);
  }
  return {};
}

Response Api::patch(const Request& request) {
  if (request.path == "/vm") {
    const bool pauses = at(readBody(request.body, "vm", release_), "state").text == "Paused";
    requireStarted(true);
    pauses ? vmm_.pause() : vmm_.resume();
  } else if (sectionOf(request.path) == "drives") {
    const Value change = readDevice(request, "drives", "drive-change");
    requireStarted(true);
    vmm_.changeDrive(change);
  } else if (request.path == "/balloon") {
    const Value change = readBody(request.body, "balloon-change", release_);
    requireStarted(true);
    vmm_.changeBalloon(change);
  } else {
    throw unknownRoute(request);
  }
  return {};
}

Response Api::load(const Value& body) {
  if (has(body, "mem_backend") == has(body, "mem_file_path")) {
    throw Refusal(std::string(has(body, "mem_backend") ? "too many fields" : "missing field") +
                  ": either `mem_backend` or `mem_file_path` exclusively is required");
  }
  requireStarted(false);
  if (vmm_.isConfiguredForBoot()) {
    throw Refusal("Loading a microVM snapshot not allowed after configuring boot-specific resources.");
  }
  try {
    inContext("Load snapshot error: Failed to restore from snapshot", [&] { vmm_.load(body); });
  } catch (const Refusal& refusal) {
    Response response = refusalOf(refusal.what());
    response.fatalReason = refusal.what();
    return response;
  }
  const bool usesOldName = flagAt(body, "enable_diff_snapshots") && release_.isAtLeast(13);
  return {.isDeprecated = usesOldName || has(body, "mem_file_path")};
}

void Api::act(const std::string& action) {
  // The probe has no keyboard driver and there are no metrics, so the other two actions do nothing.
  const bool boots = action == "InstanceStart";
  requireStarted(!boots);
  if (boots) vmm_.boot();
}

Value Api::readDevice(const Request& request, std::string_view section, std::string_view shape) const {
  const std::string_view idKey = idKeyOf(section);
  if (idKey.empty()) return readBody(request.body, shape, release_);
  const std::string id = request.path.substr(std::min(section.size() + 2, request.path.size()));
  if (id.empty()) throw Refusal("The ID cannot be empty.");
  if (!std::ranges::all_of(id, [](unsigned char letter) { return letter == '_' || std::isalnum(letter); })) {
    throw Refusal("API Resource IDs can only contain alphanumeric characters and underscores.");
  }
  Value device = readBody(request.body, shape, release_);
  if (at(device, idKey).text != id)
    throw Refusal("The id from the path does not match the id from the body!");
  return device;
}

void Api::requireStarted(bool started) const {
  if (vmm_.hasStarted() == started) return;
  throw Refusal(std::string("The requested operation is not supported ") + (started ? "before" : "after") +
                " starting the microVM.");
}

}  // namespace vmfork::simulator
