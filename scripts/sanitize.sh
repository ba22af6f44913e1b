#!/usr/bin/env bash
# scripts/sanitize.sh [address] [thread]
# Builds the native code under ASan with UBSan, and under TSan, and runs the C++ tests and some of Vitest's.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH=$PWD/node_modules/.bin:$PATH

vm_tests=(test/vm/{disks,following,model,parent-end,sharing.test})
address_tests=(test/memory/{discards,failures,fork,images,server,views} test/contract/http "${vm_tests[@]}")
thread_tests=(test/memory/{discards,failures,fork,server} "${vm_tests[@]}")
# A Firecracker that a test starts inherits the preloaded runtime, whose system calls its seccomp filter forbids.
without_firecracker='^(?!Firecracker|.* on Firecracker)'

fail() {
  echo "vmfork: $1" >&2
  exit 1
}

kinds=("$@")
(($# > 0)) || kinds=(address thread)
for kind in "${kinds[@]}"; do
  [[ $kind == address || $kind == thread ]] || fail "the sanitizers are address and thread, but got \"$kind\"."
done
command -v cmake >/dev/null || fail 'this needs CMake and GoogleTest (Debian: apt install cmake libgtest-dev).'

# The runtimes of g++ 12 crash where the kernel randomises addresses with more than 28 bits.
fixed_addresses=()
if setarch --addr-no-randomize true 2>/dev/null; then fixed_addresses=(setarch --addr-no-randomize); fi

build() {
  local sanitizers=$1
  shift
  cmake-js configure -O "$dir" --config None --log-level error "--CDVMFORK_SANITIZE=$sanitizers" >/dev/null
  [[ -d $dir/test/native ]] || fail 'CMake did not find GoogleTest (Debian: apt install libgtest-dev).'
  cmake --build "$dir" --parallel "$(nproc)" --target vmfork vmfork-tests vmfork-planted-faults "$@" \
    >"$dir/build.log" 2>&1 || { cat "$dir/build.log" && fail "the build in $dir failed."; }
}

# Links a program of the ordinary build into the sanitised one.
borrow() {
  for name; do ln -sf "$PWD/build/Release/$name" "$dir/$name"; done
}

# test/native/support/sanitizer-options.cpp sends the reports to this directory.
expect_clean() {
  local status=0
  rm -rf "$dir/reports"
  mkdir -m 777 "$dir/reports"
  "${fixed_addresses[@]}" "$@" || status=$?
  if [[ -n $(ls "$dir/reports") ]]; then
    cat "$dir"/reports/*
    fail "a sanitizer reported the above. The files are in $dir/reports."
  fi
  ((status == 0)) || fail "the tests in $dir failed."
}

expect_report() {
  if (expect_clean "$dir/vmfork-planted-faults" "$1") >"$dir/planted.log" 2>&1 ||
    ! grep -q 'a sanitizer reported' "$dir/planted.log" || ! grep -q "$2" "$dir/planted.log"; then
    cat "$dir/planted.log"
    fail "the planted fault \"$1\" did not give \"$2\", so a clean run would prove nothing."
  fi
  echo "Caught the planted fault: $2"
}

# Node is not sanitised, so the runtime is preloaded, with the C++ library whose throws it has to intercept.
# Node frees little as it exits, so only the programs and the C++ tests are checked for leaks.
expect_clean_vitest() {
  local compiler=${CXX:-c++} log="log_path='$dir/reports/report'"
  expect_clean env VMFORK_NATIVE_DIR="$dir" \
    LD_PRELOAD="$("$compiler" -print-file-name="$1") $("$compiler" -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS="$log:handle_abort=1:detect_leaks=0" UBSAN_OPTIONS="$log:abort_on_error=1" \
    TSAN_OPTIONS="$log:halt_on_error=1:ignore_noninstrumented_modules=1" \
    node scripts/test.mjs --reporter=dot --testNamePattern "$without_firecracker" "${@:2}"
}

check_address() {
  build address,undefined vmfork-simulator vmfork-disks
  borrow vmfork-launch vmfork-probe
  expect_report overflow 'heap-buffer-overflow'
  expect_report leak 'detected memory leaks'
  expect_report undefined 'misaligned address'
  expect_clean "$dir/vmfork-tests" --gtest_brief=1
  expect_clean_vitest libasan.so "${address_tests[@]}"
}

check_thread() {
  build thread vmfork-disks
  # The simulator's vCPUs race on guest memory, as real ones do.
  borrow vmfork-launch vmfork-probe vmfork-simulator
  expect_report race 'data race'
  expect_clean "$dir/vmfork-tests" --gtest_brief=1
  expect_clean_vitest libtsan.so "${thread_tests[@]}"
}

npm run --silent build
for kind in "${kinds[@]}"; do
  started=$SECONDS
  dir=$PWD/build-$kind
  echo "-- $kind"
  "check_$kind"
  echo "-- $kind is clean, after $((SECONDS - started)) s"
done
