#!/usr/bin/env bash
# Installs NVRTC, nvdisasm and the CUDA and CuTe headers if they are missing, and prints their folder.
#
#   scripts/cuda-sdk.sh [oldest]
#
# Below that folder: nvidia/cu13/{lib,bin,include} and cutlass_library/source/include. With `oldest`, it
# has only the oldest NVRTC that samebits takes, in nvidia/cuda_nvrtc/lib.
set -euo pipefail

wheels=(
  nvidia-cuda-nvrtc==13.0.88
  nvidia-cuda-nvdisasm==13.2.86
  nvidia-cuda-runtime==13.0.96
  nvidia-cuda-crt==13.0.88
  nvidia-cuda-cccl==13.0.85
  nvidia-cutlass==4.2.0.0
)
sdk="${XDG_CACHE_HOME:-$HOME/.cache}/samebits/cuda-sdk"
if [ "${1:-}" = oldest ]; then
  wheels=(nvidia-cuda-nvrtc-cu12==12.4.127)
  sdk+=-oldest
fi

fail() {
  echo "error: $*" >&2
  exit 2
}

is_installed() {
  [ -f "$sdk/wheels" ] && [ "$(<"$sdk/wheels")" = "${wheels[*]}" ]
}

has_compiler() {
  command -v g++ >/dev/null
}

install_compiler() {
  grep -qsx ID=debian /etc/os-release || fail "g++ is missing; install it with your package manager"
  local as_root=()
  [ "$(id -u)" -eq 0 ] || as_root=(sudo)
  echo "installing g++"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends g++
}

install_wheels() {
  python3 -m pip --version >/dev/null 2>&1 || fail "pip is missing; install Python 3 with pip"
  echo "installing ${wheels[*]}"
  # The rename is last, so an interrupted install is never taken for a whole one.
  rm -rf "$sdk.partial"
  python3 -m pip install --quiet --disable-pip-version-check --no-compile --no-deps \
    --target "$sdk.partial" "${wheels[@]}"
  echo "${wheels[*]}" >"$sdk.partial/wheels"
  rm -rf "$sdk"
  mv "$sdk.partial" "$sdk"
}

if ! is_installed || ! has_compiler; then
  mkdir -p "$(dirname "$sdk")"
  {
    flock 9
    has_compiler || install_compiler
    is_installed || install_wheels
  } 9>"$sdk.lock" >&2
fi
echo "$sdk"
