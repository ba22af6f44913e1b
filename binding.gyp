{
  "target_defaults": {
    "include_dirs": ["native"],
    "cflags!": ["-O3"],
    "cflags": ["-O2", "-Wall", "-Wextra", "-Werror"],
    "cflags_cc!": ["-fno-exceptions", "-fno-rtti", "-std=gnu++17", "-std=gnu++20"],
    "cflags_cc": ["-std=c++20"]
  },
  "includes": []
}
