#include "testing/simulator/schema.hpp"

#include <algorithm>

#include "testing/simulator/refusal.hpp"

namespace vmfork::simulator {
namespace {

struct Field {
  std::string_view shape;
  std::string_view name;
  // "text", "number", "flag", choices such as "|A|B|", or a shape. "[]" in front makes a list.
  std::string_view type;
  // JSON for the default, or kRequired, or empty to leave the member out.
  std::string_view fallback = "null";
  // The minor number of the release that added it.
  int since = 0;
};

constexpr std::string_view kRequired = "required";

constexpr Field kFields[] = {
    {"action", "action_type", "|FlushMetrics|InstanceStart|SendCtrlAltDel|", kRequired},

    {"balloon", "amount_mib", "number", kRequired},
    {"balloon", "deflate_on_oom", "flag", kRequired},
    {"balloon", "stats_polling_interval_s", "number", "0"},
    {"balloon", "free_page_hinting", "flag", "false", 14},
    {"balloon", "free_page_reporting", "flag", "false", 14},
    {"balloon-change", "amount_mib", "number", kRequired},

    {"boot-source", "kernel_image_path", "text", kRequired},
    {"boot-source", "initrd_path", "text"},
    {"boot-source", "boot_args", "text"},

    {"drives", "drive_id", "text", kRequired},
    {"drives", "partuuid", "text"},
    {"drives", "is_root_device", "flag", kRequired},
    {"drives", "cache_type", "|Unsafe|Writeback|", "\"Unsafe\""},
    {"drives", "is_read_only", "flag", "false"},
    {"drives", "path_on_host", "text"},
    {"drives", "rate_limiter", "limiter"},
    {"drives", "io_engine", "|Async|Sync|", "\"Sync\""},
    {"drives", "socket", "text"},
    {"drive-change", "drive_id", "text", kRequired},
    {"drive-change", "path_on_host", "text"},
    {"drive-change", "rate_limiter", "limiter"},

    {"entropy", "rate_limiter", "limiter"},

    {"limiter", "bandwidth", "bucket"},
    {"limiter", "ops", "bucket"},
    {"bucket", "size", "number", kRequired},
    {"bucket", "one_time_burst", "number"},
    {"bucket", "refill_time", "number", kRequired},

    {"logger", "log_path", "text"},
    {"logger", "level", "text"},
    {"logger", "show_level", "flag"},
    {"logger", "show_log_origin", "flag"},
    {"logger", "module", "text"},

    {"machine-config", "vcpu_count", "number", kRequired},
    {"machine-config", "mem_size_mib", "number", kRequired},
    {"machine-config", "smt", "flag", "false"},
    {"machine-config", "cpu_template", "text", ""},
    {"machine-config", "track_dirty_pages", "flag", "false"},
    {"machine-config", "huge_pages", "|None|2M|", "\"None\""},

    {"network-interfaces", "iface_id", "text", kRequired},
    {"network-interfaces", "host_dev_name", "text", kRequired},
    {"network-interfaces", "guest_mac", "text"},
    {"network-interfaces", "mtu", "number", "null", 16},
    {"network-interfaces", "rx_rate_limiter", "limiter"},
    {"network-interfaces", "tx_rate_limiter", "limiter"},

    {"pmem", "id", "text", kRequired},
    {"pmem", "path_on_host", "text", kRequired},
    {"pmem", "root_device", "flag", "false"},
    {"pmem", "read_only", "flag", "false"},
    {"pmem", "rate_limiter", "limiter", "null", 16},

    {"serial", "serial_out_path", "text"},
    {"serial", "rate_limiter", "bucket", "null", 16},

    {"create", "snapshot_type", "|Diff|Full|", "\"Full\""},
    {"create", "snapshot_path", "text", kRequired},
    {"create", "mem_file_path", "text", kRequired},

    {"load", "snapshot_path", "text", kRequired},
    {"load", "mem_file_path", "text"},
    {"load", "mem_backend", "backend"},
    {"load", "enable_diff_snapshots", "flag"},
    {"load", "track_dirty_pages", "flag", "false", 13},
    {"load", "resume_vm", "flag"},
    {"load", "network_overrides", "[]tap", "[]", 12},
    {"load", "vsock_override", "vsock-path", "null", 16},
    {"load", "clock_realtime", "flag", "false", 16},
    {"load", "huge_pages", "text", "null", 17},
    {"backend", "backend_path", "text", kRequired},
    {"backend", "backend_type", "|File|Uffd|", kRequired},
    {"tap", "iface_id", "text", kRequired},
    {"tap", "host_dev_name", "text", kRequired},
    {"vsock-path", "uds_path", "text", kRequired},

    {"vm", "state", "|Paused|Resumed|", kRequired},

    {"vsock", "vsock_id", "text", ""},
    {"vsock", "guest_cid", "number", kRequired},
    {"vsock", "uds_path", "text", kRequired},
};

bool belongs(const Field& field, std::string_view shape, const Release& release) {
  if (field.shape != shape) return false;
  const bool isBackported =
      field.name == "clock_realtime" &&
      (release.isAtLeast(15, 1) || (release.isAtLeast(14, 4) && !release.isAtLeast(15)));
  return field.since == 0 || isBackported || release.isAtLeast(field.since);
}

void expect(bool isRight, const Value& value, std::string_view type) {
  if (!isRight) throw Refusal("invalid type: " + toText(value) + ", expected " + std::string(type));
}

void checkValue(Value& value, std::string_view type, const Release& release);

void checkObject(Value& object, std::string_view shape, const Release& release) {
  expect(object.kind == Value::Kind::Object, object, shape);
  for (const Value& member : object.items) {
    const auto isIt = [&](const Field& field) {
      return field.name == member.key && belongs(field, shape, release);
    };
    if (std::ranges::none_of(kFields, isIt)) throw Refusal("unknown field `" + member.key + "`");
  }
  for (const Field& field : kFields) {
    if (!belongs(field, shape, release)) continue;
    if (has(object, field.name)) {
      checkValue(slot(object, field.name), field.type, release);
    } else if (field.fallback == kRequired) {
      throw Refusal("missing field `" + std::string(field.name) + "`");
    } else if (!field.fallback.empty()) {
      put(object, field.name, json::parse(field.fallback).value);
    }
  }
}

void checkValue(Value& value, std::string_view type, const Release& release) {
  if (type == "text") return expect(value.kind == Value::Kind::String, value, "a string");
  if (type == "number") return expect(value.asUnsigned().has_value(), value, "an unsigned integer");
  if (type == "flag") return expect(value.kind == Value::Kind::Boolean, value, "a boolean");
  if (type.starts_with("[]")) {
    expect(value.kind == Value::Kind::Array, value, "a sequence");
    for (Value& item : value.items) checkValue(item, type.substr(2), release);
  } else if (type.starts_with('|')) {
    const bool isChoice = value.text.find('|') == std::string::npos &&
                          type.find('|' + value.text + '|') != std::string_view::npos;
    if (!isChoice)
      throw Refusal("unknown variant `" + value.text + "`, expected one of " + std::string(type));
  } else {
    checkObject(value, type, release);
  }
}

}  // namespace

Value readBody(std::string_view body, std::string_view shape, const Release& release) {
  return inContext("An error occurred when deserializing the json body of a request", [&] {
    json::Parsed parsed = json::parse(body);
    if (parsed.status != json::Status::Complete) throw Refusal("the body is not JSON");
    checkObject(parsed.value, shape, release);
    return std::move(parsed.value);
  });
}

}  // namespace vmfork::simulator
