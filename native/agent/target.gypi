{
  "targets": [
    {
      "target_name": "vmfork-agent",
      "type": "executable",
      "sources": ["<!@(node scripts/join-sources.mjs native/agent/sources.txt)"],
      "cflags": ["-ffunction-sections", "-fdata-sections"],
      # It runs in an initrd that has no libraries, and stays in every guest's memory.
      "ldflags!": ["-rdynamic"],
      "ldflags": ["-static", "-s", "-Wl,--gc-sections"]
    }
  ]
}
