# For "npm run proto", which runs in the repository's root.
version: v2
clean: true
inputs:
  - directory: lib/e2b/envd/proto
plugins:
  - local: protoc-gen-es
    out: lib/e2b/envd/generated
    opt: [target=ts, import_extension=js]
