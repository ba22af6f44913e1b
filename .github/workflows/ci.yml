name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

# All jobs run on Debian 12, like .ci/run. Without --privileged, Docker withholds KVM, userfaultfd and namespaces.
jobs:
  checks:
    name: Every check, on the simulator
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      image: node:20-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - run: git config --global --add safe.directory '*'
      - run: bash .ci/run

  firecracker:
    name: Official Firecracker on KVM, Node ${{ matrix.node }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        node: ["20.17", "24"]
    container:
      image: node:${{ matrix.node }}-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: git config --global --add safe.directory '*'
      - run: bash .ci/run system build python
      - name: Install Firecracker
        run: |
          node dist/cli/main.js setup --json >"$RUNNER_TEMP/setup.json"
          dirname "$(node -p "require('$RUNNER_TEMP/setup.json').firecracker")" >>"$GITHUB_PATH"
      - name: Make sure that no test is skipped for want of Firecracker or KVM
        run: |
          firecracker --version
          test -w /dev/kvm
          node dist/cli/main.js doctor
      - run: bash .ci/run test examples bench linux
        env:
          VMFORK_LINUX_HOST: native
      - run: npm run test:linux -- --tags-filter long
        env:
          VMFORK_LINUX_HOST: native

  benchmark:
    name: The headline benchmark, on Linux guests
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      image: node:20-bookworm
      options: --privileged --init --shm-size 10g
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: bash .ci/run system build
      - run: node dist/cli/main.js setup
      - run: node dist/cli/main.js bench --image python:3.12-slim fork stalls rollouts
      - run: cat vmfork-bench/results.md >>"$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        with:
          name: benchmark
          path: vmfork-bench
