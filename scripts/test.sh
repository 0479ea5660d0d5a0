#!/usr/bin/env bash
# Installs what is missing, then runs the checks.
#
#   scripts/test.sh [--full] [rust] [arm] [cuda] [python] [web] [release] [compilers]
#
# rust is the lints and the CPU and WGSL tests, arm the NEON kernels under qemu, cuda the tests on the
# emulated driver, python the wheel and its tests, web the page in Chromium, and release scripts/guard.sh.
# With none named, these run.
# --full adds the long sweeps: all 2^32 casts, tensors larger than a WebGPU binding, the oldest PyTorch,
# and the whole of each sweep that CONTRIBUTING.md lists as sampled.
# With no part named it also adds compilers, which gives every WGSL kernel to real GPU compilers.
set -euo pipefail
cd "$(dirname "$0")/.."

fail() {
  echo "error: $*" >&2
  exit 2
}

step() {
  printf '\n== %s (at %d s)\n' "$*" "$SECONDS"
}

parts=()
sweeps=()
for argument in "$@"; do
  case "$argument" in
    --full) export SAMEBITS_FULL=1 && sweeps=(--include-ignored) ;;
    rust | arm | cuda | python | web | release | compilers) parts+=("$argument") ;;
    *) fail "unknown argument '$argument'; usage: scripts/test.sh [--full] [rust] [arm] [cuda] [python] [web] [release] [compilers]" ;;
  esac
done
if [ ${#parts[@]} -eq 0 ]; then
  parts=(rust arm cuda python web release)
  [ "${SAMEBITS_FULL:-}" != 1 ] || parts+=(compilers)
fi
# Without their data, these are not for --full to include.
[ -n "${SAMEBITS_VECTORS:-}" ] || [ ${#sweeps[@]} -eq 0 ] || sweeps+=(--skip recorded_sweeps --skip hardware_results)

swiftshader=/usr/lib/chromium/vk_swiftshader_icd.json

install_debian_packages() {
  local missing=() as_root=() package
  for package in "$@"; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  [ "$(id -u)" -eq 0 ] || as_root=(sudo)
  step "installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

on_vulkan_driver() {
  local driver=$1
  shift
  [ -f "$driver" ] || fail "the software Vulkan driver $driver is missing"
  WGPU_BACKEND=vulkan VK_ICD_FILENAMES="$driver" NODEVICE_SELECT=1 "$@"
}

is_debian() {
  grep -qsx ID=debian /etc/os-release
}

# Runs a command on lavapipe on Debian, and elsewhere on the machine's own adapter.
with_an_adapter() {
  if ! is_debian; then
    "$@"
    return
  fi
  # Debian 12 puts the architecture in the name, and later releases do not.
  local lavapipe
  lavapipe="/usr/share/vulkan/icd.d/lvp_icd.$(uname -m).json"
  [ -f "$lavapipe" ] || lavapipe=/usr/share/vulkan/icd.d/lvp_icd.json
  on_vulkan_driver "$lavapipe" "$@"
}

# The command, built as the tests build it. `cargo build` would choose other features for wgpu's
# dependencies, and so compile wgpu and all our crates a second time.
build_command() {
  cargo test --locked --quiet --no-run --test command
  export SAMEBITS_COMMAND="$CARGO_TARGET_DIR/debug/samebits"
}

lint() {
  step "format, lints and docs"
  cargo fmt --all --check
  cargo clippy --locked --workspace --all-targets -- -D warnings
  # Those that run only when named. Beside --all-targets, cargo would ignore their names.
  cargo clippy --locked --workspace --test '*' -- -D warnings
  for features in "" cli cuda; do
    cargo clippy --locked -p samebits --no-default-features --features "$features" -- -D warnings
  done
  RUSTDOCFLAGS="-D warnings" cargo doc --locked --workspace --no-deps
  cargo package --locked --workspace --no-verify --allow-dirty --quiet
}

test_rust() {
  step "tests"
  with_an_adapter cargo test --locked -- ${sweeps[@]+"${sweeps[@]}"}
  if is_debian; then
    step "a Vulkan driver that drops and damages work"
    with_an_adapter cargo test --locked --test vulkan
    step "WGSL on SwiftShader"
    # It compiles every shader afresh for each device. Chromium runs the suite's native form on it.
    local tests=(conforms_in_the_integer_form the_float_module the_short_cut demo_gives_one_known_digest)
    [ "${SAMEBITS_FULL:-}" != 1 ] || tests=(
      # Every test, so that none that uses a GPU is missed, but for the long ones that use none, and for
      # the benchmark, the GPU check and training in the integer form, whose kernels other tests compare.
      --skip={cpu_conforms,the_heap_,kernels_need_,within_f32_rounding,every_result_is_the,threads_change_no,with_the_defaults,exported_cases,the_integer_form_of}
      --skip={bench_,check_replaces_,attention_needs_}
    )
    SAMEBITS_FULL=0 on_vulkan_driver "$swiftshader" cargo test --locked --tests -- "${tests[@]}"
  fi

  step "demos"
  # The tests' build has made them.
  for demo in demos/*.rs; do
    SAMEBITS_BACKEND=cpu "$CARGO_TARGET_DIR/debug/examples/$(basename "$demo" .rs)"
  done
}

# In a subshell, since it may change the toolchain.
test_arm() (
  step "aarch64, emulated"
  local target=aarch64-unknown-linux-gnu
  build_for "$target"
  export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
  export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu"
  cargo test --locked --target "$target" --no-default-features --test library -- simd_level golden_digests
)

# emulated CHIPS ARGUMENTS...: cargo test, with one device for each chip.
emulated() {
  SAMEBITS_EMULATED_SM=$1 scripts/cuda-emulated.sh cargo test --locked "${@:2}"
}

test_cuda() {
  step "the emulated CUDA driver"
  local driver=(--manifest-path tests/cuda-driver/Cargo.toml) chips=90,89,120,80
  cargo fmt "${driver[@]}" --check
  cargo clippy --locked "${driver[@]}" --all-targets -- -D warnings
  cargo test --locked "${driver[@]}"

  step "CUDA, emulated"
  [ "${SAMEBITS_FULL:-}" != 1 ] || chips+=,75,100
  emulated "$chips" --test cuda -- --skip offsets:: ${sweeps[@]+"${sweeps[@]}"}
  SAMEBITS_EMULATED_GRID_ENDS=64 SAMEBITS_EMULATED_MEMORY=$((80 << 30)) \
    emulated 90,89 --test cuda -- offsets:: --test-threads=1
  # The hardware results have just run, with a check of the kernel that gave them.
  SAMEBITS_FULL=0 SAMEBITS_TEST_GPU=cuda,cuda:1,cuda:2 emulated 90,89,120 \
    --test library -- bad_input:: edge_cases:: tensor_cores:: --skip layers:: --skip all_hardware_results
  local skipped=(integer_form threads_change_no a_warm_step_on_wgpu cli:: conformance:: wrong_backends::
    tensor_cores:: edge_cases:: oracle_)
  # The run that moves between backends takes steps of every recipe on the card too, and has the same digests.
  [ "${SAMEBITS_FULL:-}" = 1 ] || skipped+=(every_recipe_has_one_digest)
  SAMEBITS_TEST_GPU=cuda emulated 90 --test command --test library -- backend "${skipped[@]/#/--skip=}"
}

rehearse_gpu_check() {
  if [ "${SAMEBITS_FULL:-}" = 1 ]; then
    step "the GPU check, rehearsed"
    local venv folder
    python_environment venv python/tests/requirements.txt
    folder=$(scripts/gpu-check.sh "$CARGO_TARGET_DIR/gpu-check")
    # PyTorch cannot run on the emulator, and brings a newer NVRTC than that reads.
    local libraries="$CARGO_TARGET_DIR/gpu-check-libraries" driver_path
    driver_path=$(scripts/cuda-emulated.sh printenv LD_LIBRARY_PATH)
    mkdir -p "$libraries"
    ln -sf "${driver_path%%:*}"/libcublasLt* "$(scripts/cuda-sdk.sh)"/nvidia/cu13/lib/libnvrtc* "$libraries"
    SAMEBITS_TEST_TENSORS=cpu SAMEBITS_CUDA_LIBRARIES=$libraries with_an_adapter scripts/cuda-emulated.sh \
      "$venv/python" "$folder/check.py" --report "$folder/report.json" --time-limit 7200
  fi
}

# python_environment NAME REQUIREMENTS: sets venv to its programs, which live outside the checkout.
python_environment() {
  local folder="$cache/$1" wanted=$2
  if ! cmp -s "$wanted" "$folder/requirements.txt"; then
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' || fail "the tests need Python 3.11 or later"
    step "installing $wanted"
    python3 -m venv "$folder"
    "$folder/bin/pip" install --quiet --disable-pip-version-check --no-compile -r "$wanted"
    cp "$wanted" "$folder/requirements.txt"
  fi >&2
  venv=$folder/bin
}

prepare_python() {
  local venv
  python_environment venv python/tests/requirements.txt
  step "Python format, lints and types"
  "$venv/ruff" format --check --no-cache .
  "$venv/ruff" check --no-cache .
  "$venv/mypy" --cache-dir "$CARGO_TARGET_DIR/mypy"

  step "the wheel, built and installed"
  rm -rf "$wheels"
  "$venv/maturin" build --locked --release --quiet --interpreter "$venv/python" --out "$wheels"
  "$venv/pip" install --quiet --disable-pip-version-check --force-reinstall --no-deps "$wheels"/*.whl
}

test_python() {
  local venv
  python_environment venv python/tests/requirements.txt
  step "the wheel, tested"
  local pytest=(env -u PYTHONPATH "$venv/pytest" -q -p no:cacheprovider)
  with_an_adapter "${pytest[@]}" -n 2 --dist loadfile --durations 10
  if [ "$(uname -s)" = Linux ]; then
    step "CUDA arrays, emulated"
    # PyTorch brings a newer NVRTC than the emulator reads.
    SAMEBITS_CUDA_LIBRARIES="$(scripts/cuda-sdk.sh)/nvidia/cu13/lib" SAMEBITS_EMULATED_SM=90,90 \
      scripts/cuda-emulated.sh "${pytest[@]}" python/tests/{emulated_cuda,cuda_tensors}.py
    SAMEBITS_CUDA_LIBRARIES="$(scripts/cuda-sdk.sh)/nvidia/cu13/lib" SAMEBITS_EMULATED_HOST_MEMORY=1 \
      scripts/cuda-emulated.sh "${pytest[@]}" python/tests/cuda_graphs.py
  fi

  if [ "${SAMEBITS_FULL:-}" = 1 ]; then
    step "the oldest PyTorch and NumPy that we claim"
    python_environment oldest-venv python/tests/requirements-oldest.txt
    "$venv/pip" install --quiet --disable-pip-version-check --force-reinstall --no-deps "$wheels"/*.whl
    with_an_adapter env -u PYTHONPATH "$venv/pytest" -q -p no:cacheprovider \
      python/tests/test_{autocast,debug,exact,loss,modules,optimizer,ranks,scaling,state,tools}.py

    step "pip install of the latest commit, from its git URL"
    local empty="$CARGO_TARGET_DIR/from-git"
    python3 -m venv --clear "$empty"
    CARGO_TARGET_DIR="$empty/target" "$empty/bin/pip" install --quiet "git+file://$PWD"
    "$empty/bin/python" -I -c 'import samebits; assert samebits.cast(1.0, backend="cpu") == 0x38'
  fi
}

prepare_web() {
  local venv target=wasm32-unknown-unknown
  python_environment web-venv tests/web/requirements.txt
  step "the page, built and linted"
  rm -rf "$SAMEBITS_PAGE"
  scripts/web.sh --out "$SAMEBITS_PAGE"
  (
    build_for "$target"
    cargo clippy --locked --target "$target" -p samebits-web --lib -- -D warnings
  )
}

test_web() {
  local venv
  python_environment web-venv tests/web/requirements.txt
  step "the page, in Chromium"
  "$venv/pytest" -q -p no:cacheprovider --durations 5 tests/web
}

test_release() {
  step "the release's promises"
  scripts/guard.sh
}

test_compilers() {
  step "every WGSL kernel, through real GPU compilers"
  scripts/compilers.sh
}

command -v cargo >/dev/null || fail "cargo is missing; install Rust from https://rustup.rs"
cargo fmt --version >/dev/null 2>&1 || rustup component add rustfmt
cargo clippy --version >/dev/null 2>&1 || rustup component add clippy
source scripts/build-folder.sh
# Every run holds its own trials, and leaves the user's verdicts alone.
export SAMEBITS_WGSL_CACHE="$CARGO_TARGET_DIR/wgsl-cache"
rm -rf "$SAMEBITS_WGSL_CACHE"
export SAMEBITS_PAGE="$CARGO_TARGET_DIR/tested-page"
wheels="$CARGO_TARGET_DIR/wheels"
# Tests start many interpreters, and each would compile PyTorch again.
export PYTHONPYCACHEPREFIX="$cache/bytecode"
unset PYTHONDONTWRITEBYTECODE
# PyTorch's idle threads would spin on cores that other tests need.
export OMP_WAIT_POLICY=PASSIVE

# Why a part cannot run on this machine, if it cannot.
obstacle() {
  case "$1" in
    cuda) [ "$(uname -s)" = Linux ] || echo "its emulated driver needs Linux" ;;
    arm) [ "$(uname -m)" = x86_64 ] && [ -f /etc/debian_version ] || echo "its emulator needs Debian or Ubuntu on x86-64" ;;
    compilers) [ "$(uname -m)" = x86_64 ] && is_debian || echo "they need Debian on x86-64" ;;
  esac
}

# What a part needs from Debian. SwiftShader ships with chromium.
packages_for() {
  local lavapipe="libvulkan1 mesa-vulkan-drivers"
  case "$1" in
    rust) ! is_debian || echo "$lavapipe chromium" ;;
    arm) echo qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross ;;
    cuda | python) ! is_debian || echo "$lavapipe" ;;
    web) ! is_debian || echo chromium ;;
    compilers) echo wine64 gcc-mingw-w64-x86-64-win32 ;;
  esac
  [[ $1 != release && $1 != compilers ]] || command -v npm >/dev/null || echo npm
}

chosen=" " packages=()
for part in "${parts[@]}"; do
  reason=$(obstacle "$part")
  if [ -z "$reason" ]; then
    chosen+="$part "
    # shellcheck disable=SC2207
    packages+=($(packages_for "$part"))
  elif [ ${#parts[@]} -gt 1 ]; then
    step "$part is NOT tested: $reason"
  else
    fail "$part cannot be tested: $reason"
  fi
done

# run PART:FUNCTION...: calls each function whose part is chosen.
run() {
  local job
  for job in "$@"; do
    [[ $chosen != *" ${job%:*} "* ]] || "${job#*:}"
  done
}

# Like run, but in the background. `join` waits for it, and prints what it has printed.
meanwhile() {
  # In a process group of its own, so that all of it can be ended.
  set -m
  run "$@" >"$log" 2>&1 </dev/null &
  background=$!
  set +m
}

join() {
  local status=0
  wait "$background" || status=$?
  background=
  cat "$log"
  return "$status"
}

log=$(mktemp) background=
trap 'rm -f "$log"; [ -z "$background" ] || kill -- "-$background" 2>/dev/null || true' EXIT

# Most steps leave a core idle at times, so two run at once. Those in the background need little memory.
meanwhile python:prepare_python web:prepare_web
install_debian_packages ${packages[@]+"${packages[@]}"}
run rust:test_rust cuda:test_cuda python:build_command web:build_command
join
run cuda:rehearse_gpu_check
meanwhile arm:test_arm rust:lint release:test_release
run python:test_python web:test_web
join
run compilers:test_compilers
step "passed"
