# A host of a fleet. docs/fleet.md says how to run it.
FROM node:22-bookworm AS build
WORKDIR /source
COPY . .
RUN npm ci --ignore-scripts && npm run build && npm pack --pack-destination /tmp

FROM node:22-bookworm-slim
RUN apt-get update \
  && apt-get install -y --no-install-recommends \
    bzip2 ca-certificates e2fsprogs fuse3 iproute2 kmod lz4 nftables skopeo tini xz-utils zstd \
  && rm -rf /var/lib/apt/lists/*
COPY --from=build /tmp/vmfork-*.tgz /tmp/
RUN npm install --global --ignore-scripts /tmp/vmfork-*.tgz && rm -rf /tmp/vmfork-*.tgz /root/.npm
# Every host of a fleet then has the same Firecracker and guest kernel.
RUN vmfork setup
ENV VMFORK_DIR=/var/lib/vmfork
VOLUME /var/lib/vmfork
EXPOSE 8420 8421
# tini signals only the server, whose VMs must live until it has moved them.
ENTRYPOINT ["tini", "--", "vmfork"]
CMD ["serve", "--host", "0.0.0.0"]
