{
  "target_defaults": {
    "include_dirs": ["native"],
    "cflags!": ["-O3"],
    "cflags": ["-O2", "-Wall", "-Wextra", "-Werror"],
    "cflags_cc!": ["-fno-exceptions", "-fno-rtti", "-std=gnu++17", "-std=gnu++20"],
    "cflags_cc": ["-std=c++20"]
  },
  "includes": ["native/testing/probe/target.gypi", "native/testing/simulator/target.gypi", "native/agent/target.gypi"],
  "targets": [
    {
      "target_name": "vmfork",
      "sources": ["<!@(node scripts/join-sources.mjs native/sources.txt)"],
      "include_dirs": ["<!(node -p \"require('node-addon-api').include_dir\")"],
      "defines": [
        "NAPI_VERSION=8",
        "NODE_ADDON_API_CPP_EXCEPTIONS",
        "NODE_ADDON_API_CPP_EXCEPTIONS_ALL",
        "NODE_API_SWALLOW_UNTHROWABLE_EXCEPTIONS"
      ],
      "cflags": ["-fvisibility=hidden"],
      # A worker that ends would otherwise unload the code from under thread-local destructors.
      "ldflags": ["-Wl,-z,nodelete"]
    },
    {
      "target_name": "vmfork-launch",
      "type": "executable",
      "sources": ["native/launcher/main.cpp"],
      # It runs before every VM, and loading shared libraries would double what that costs.
      "ldflags!": ["-rdynamic"],
      "ldflags": ["-static"]
    },
    {
      "target_name": "vmfork-disks",
      "type": "executable",
      "sources": ["<!@(node scripts/join-sources.mjs native/disks/sources.txt)"],
      "ldflags!": ["-rdynamic"],
      "ldflags": ["-static"]
    }
  ]
}
