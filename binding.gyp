{
  "target_defaults": {
    "include_dirs": ["native"],
    "cflags!": ["-O3"],
    "cflags": ["-O2", "-Wall", "-Wextra", "-Werror"],
    "cflags_cc!": ["-fno-exceptions", "-fno-rtti", "-std=gnu++17", "-std=gnu++20"],
    "cflags_cc": ["-std=c++20"]
  },
  "includes": ["native/probe/target.gypi", "native/simulator/target.gypi", "native/agent/target.gypi"],
  "targets": [
    {
      "target_name": "vmfork-launch",
      "type": "executable",
      "sources": ["native/launcher/main.cpp"],
      # It runs before every VM, and loading shared libraries would double what that costs.
      "ldflags!": ["-rdynamic"],
      "ldflags": ["-static"]
    }
  ]
}
