#!/usr/bin/env bash
# The steps of .ci/run. It runs the one that is named, from the checkout's root.
set -euo pipefail

# Programs that only CI needs, and that package.json should not bring to every contributor.
tools=$PWD/build-ci/tools
export PATH=$PWD/node_modules/.bin:$tools/node_modules/.bin:$tools/conda/bin:$PATH:$tools
# The package's steps compile the same sources twice more, in other directories.
export PATH=/usr/lib/ccache:$PATH CCACHE_DIR=$PWD/build-ci/ccache CCACHE_NOHASHDIR=1
# An install from git adds only this flag, which changes no object that the step "build" has compiled.
export CCACHE_IGNOREOPTIONS=-Wno-error
venv=$tools/python

step_system() {
  local packages=(
    build-essential ccache python3 python3-numpy python3-pip python3-venv git cmake libgtest-dev
    clang-format clang-tidy shellcheck
    qemu-system-x86 busybox-static e2fsprogs fakeroot skopeo cpio zstd xz-utils lz4 bzip2 debootstrap
    kmod iproute2 nftables xfsprogs fuse3 strace graphviz procps ca-certificates postgresql
  )
  export DEBIAN_FRONTEND=noninteractive
  apt-get -q -o Acquire::Retries=3 update
  apt-get -qq -y -o Acquire::Retries=3 -o DPkg::Lock::Timeout=300 -o Dpkg::Use-Pty=0 \
    install --no-install-recommends "${packages[@]}"

  if ! command -v weed >/dev/null && command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$tools/seaweedfs" --channel conda-forge seaweedfs &&
      ln -sf "$tools/seaweedfs/bin/weed" "$tools/weed"
  fi
  command -v weed || echo 'The tests of buckets will be skipped: weed is not on PATH, and micromamba is missing or could not install it.'

  local version
  version=$(node --version 2>/dev/null || echo v0)
  if ! printf 'v20.17.0\n%s\n' "$version" | sort --version-sort --check=quiet; then
    echo "Node.js 20.17 or newer must be on PATH, with npm. Debian 12's own package is too old." >&2
    return 1
  fi
  echo "Node.js $version, Linux $(uname -r), Firecracker: $(command -v firecracker || echo none)"
}

step_build() { npm run build; }

step_python() {
  python3 -m venv --clear "$venv"
  "$venv/bin/pip" install --quiet --disable-pip-version-check --requirement .ci/requirements.txt --editable python
  local status=0
  "$venv/bin/ruff" check || status=1
  "$venv/bin/ruff" format --diff || status=1
  "$venv/bin/mypy" --strict --python-version 3.10 --cache-dir build-ci/mypy python bench || status=1
  return "$status"
}

# Without the variable, whatever needs Python is skipped, which must not go unnoticed here.
with_python() {
  if ! "$venv/bin/python" -c 'import vmfork' 2>/dev/null; then
    echo 'The Python packages are missing. Run the step "python" first.' >&2
    return 1
  fi
  VMFORK_TEST_PYTHON=$venv/bin/python "$@"
}

step_test() { with_python npm test; }

step_biome() { npm run lint; }

step_imports() { node scripts/check-imports.mjs; }

step_api() { npm run api -- --check; }

step_clang-format() {
  git ls-files -z '*.cpp' '*.hpp' | xargs -0 clang-format --dry-run --Werror
}

step_workflow() {
  shellcheck .ci/run .ci/steps.sh scripts/*.sh
  if ! command -v actionlint >/dev/null && command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$tools/conda" --channel conda-forge actionlint || true
  fi
  if command -v actionlint >/dev/null; then
    actionlint .github/workflows/*.yml
  else
    echo 'Skipped actionlint: it is not on PATH, and micromamba is missing or could not install it.'
  fi
}

step_examples() {
  for example in examples/*.js; do
    echo "-- $example"
    node "$example"
  done
  # The step "test" runs the manual's examples. This adds the slow parts: mypy, and the example with Ray.
  VMFORK_TEST_THOROUGH=1 with_python vitest run test/docs/types test/docs/bucket -t 'Python|Ray'
}

step_bench() {
  if command -v firecracker >/dev/null && [[ -w /dev/kvm ]]; then
    with_python npm run bench -- --quick
  else
    with_python npm run bench -- --quick --simulator
  fi
}

step_package() {
  npm install --prefix "$tools" --no-save --no-audit --no-fund bun@1.5.0 deno@2.9.6
  echo "Bun $(bun --version), $(deno --version | sed -n 1p)"
  # The checks skip a runtime that they cannot find, which must not go unnoticed here.
  command -v bun deno
  npm run test:package
}

step_cmake() {
  CMAKE_BUILD_PARALLEL_LEVEL=$(nproc) npm run build:cmake
  build-cmake/vmfork-tests --gtest_brief=1
  VMFORK_NATIVE_DIR=$PWD/build-cmake node examples/best-of-n.js
}

step_sanitize() { bash scripts/sanitize.sh; }

step_linux() {
  echo 'Skipped are the tests with the tag "long", which do not fit into the hour. Without the filter they run.'
  with_python npm run test:linux -- --tags-filter '!long'
}

step_clang-tidy() { node scripts/clang-tidy.mjs; }

"step_$1"
