{
  "conditions": [
    ["target_arch=='x64'", {
      "targets": [
        {
          "target_name": "vmfork-probe",
          "type": "executable",
          "sources": ["<!@(cat native/testing/probe/sources.txt)"],
          "cflags!": ["-fPIC", "-pthread"],
          "cflags": [
            "-ftree-vectorize", "-msse4.1", "-ffreestanding", "-fno-pie", "-fno-stack-protector",
            "-fcf-protection=none", "-fno-asynchronous-unwind-tables"
          ],
          # The package's defaults strip these from cflags_cc, so they are passed under another spelling.
          "cflags_cc": ["-fno-exceptions -fno-rtti"],
          "ldflags!": ["-pthread", "-rdynamic"],
          "ldflags": [
            "-nostdlib", "-static", "-no-pie", "-Wl,--build-id=none", "-Wl,-z,max-page-size=4096",
            "-Wl,-T,../native/testing/probe/guest/link.ld"
          ]
        },
        {
          "target_name": "vmfork-probe-linux",
          "type": "executable",
          "sources": ["<!@(cat native/testing/probe/linux/sources.txt)"],
          "cflags": ["-ftree-vectorize", "-msse4.1"],
          "ldflags!": ["-rdynamic"],
          "ldflags": ["-static"]
        }
      ]
    }]
  ]
}
