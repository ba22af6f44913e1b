{
  "targets": [
    {
      "target_name": "vmfork-simulator",
      "type": "executable",
      "sources": ["<!@(node scripts/join-sources.mjs native/testing/simulator/sources.txt)"],
      # The probe's loops are the simulator's only heavy work.
      "cflags": ["-ftree-vectorize"],
      "conditions": [["target_arch=='x64'", {"cflags": ["-msse4.1"]}]],
      # Tests start thousands of these, and loading shared libraries would double what that costs.
      "ldflags!": ["-rdynamic"],
      "ldflags": ["-static"]
    }
  ]
}
