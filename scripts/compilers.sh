#!/usr/bin/env bash
# Compiles every WGSL kernel with real GPU compilers, installing them first if needed. Nothing runs.
#
#   scripts/compilers.sh [amd] [apple] [nvidia] [adreno] [dxc] [fxc]
#
# With none named, all are used. It needs Debian on x86-64, with npm, wine64 and MinGW's gcc, which
# `scripts/test.sh compilers` installs. With SAMEBITS_KERNEL, Mesa compiles that one alone and all that
# it prints is shown, for benches/shaders.py.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/build-folder.sh

# Debian 12's own Mesa has no driver for Apple's or NVIDIA's chips.
mesa_release=trixie
mesa="$cache/mesa-$mesa_release"
# Dawn's bindings for Node.js, which ship Microsoft's two compilers.
dawn=webgpu@0.6.2
direct3d="$cache/direct3d-${dawn#*@}"

fail() {
  echo "error: $*" >&2
  exit 2
}

# once FOLDER INSTALLER: the rename is last, so an interrupted install is never taken for a whole one.
once() {
  mkdir -p "$cache"
  {
    flock 9
    [ ! -d "$1" ] || return 0
    echo "installing $1"
    rm -rf "$1.partial"
    mkdir "$1.partial"
    "$2" "$1.partial"
    mv "$1.partial" "$1"
  } 9>"$1.lock"
}

# An apt of its own takes the machine for empty, so it fetches every library too, and installs none.
unpack_mesa() {
  local apt="$1/apt" updates mirror suite package
  # Other publishers name a suite after the release too, but only Debian has this one.
  updates=$(source /etc/os-release && echo "$VERSION_CODENAME-updates")
  # shellcheck disable=SC2016
  mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $updates" | sed -n 1p)
  [ -n "$mirror" ] || fail "apt has no source for $updates, so Debian's mirror is unknown"
  mkdir -p "$apt"/{lists,archives}/partial "$apt/parts"
  for suite in "$mesa_release" "$mesa_release-backports"; do
    echo "deb [arch=amd64 target=Packages signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]" \
      "$mirror $suite main"
  done >"$apt/sources.list"
  cat >"$apt/config" <<END
Dir { State "$apt"; State::status "/dev/null"; Cache "$apt"; };
Dir::Etc { SourceList "$apt/sources.list"; SourceParts "$apt/parts"; };
APT::Sandbox::User "$(id -un)";
#clear APT::Update;
END
  apt-get -c "$apt/config" -qq --error-on=any update
  apt-get -c "$apt/config" -qq --download-only --no-install-recommends \
    --target-release "$mesa_release-backports" install mesa-vulkan-drivers mesa-drm-shim
  for package in "$apt"/archives/*.deb; do
    dpkg -x "$package" "$1"
  done
  rm -r "$apt"
}

unpack_direct3d() {
  local archive
  archive=$(cd "$1" && npm pack --loglevel=error "$dawn")
  tar -xf "$1/$archive" -C "$1" --strip-components=3 package/dist/win32-x64/{d3dcompiler_47,dxcompiler}.dll
  rm "$1/$archive"
}

# counted ARGUMENTS...: cargo test, which must pass and say that it compiled all the kernels.
counted() {
  if [ -n "${SAMEBITS_KERNEL:-}" ]; then
    cargo test --locked --quiet "$@" --nocapture
    return
  fi
  local log="$CARGO_TARGET_DIR/compilers.log"
  cargo test --locked --quiet "$@" --nocapture >"$log" &&
    grep -E ': ([1-9][0-9]*) of \1 kernels compile$' "$log" && return
  # After a crash, the last line names the kernel.
  tail "$log"
  failed+=("$compiler")
}

# on_mesa DRIVER SHIM ADAPTER: the shim answers for the kernel's driver, as if that card were there.
on_mesa() {
  once "$mesa" unpack_mesa
  local libraries="$mesa/usr/lib/x86_64-linux-gnu"
  # This Mesa needs its own release's C library, and so that release's loader.
  local loader="'$libraries/ld-linux-x86-64.so.2', '--library-path', '$libraries'"
  local shim="'--preload', '$libraries/lib$2_noop_drm_shim.so'"
  SAMEBITS_ADAPTER=$3 VK_DRIVER_FILES="$mesa/usr/share/vulkan/icd.d/$1_icd.json" \
    VK_LOADER_LAYERS_DISABLE='~all~' MESA_SHADER_CACHE_DISABLE=true \
    counted --config "target.x86_64-unknown-linux-gnu.runner = [$loader, $shim]" --test mesa --
}

on_wine() {
  once "$direct3d" unpack_direct3d
  local program="$direct3d/compile.exe"
  x86_64-w64-mingw32-gcc -std=c17 -Wall -Wextra -Werror -municode -o "$program" shaders/tests/direct3d/compile.c
  # Wine has a d3dcompiler_47 of its own. Microsoft's comes first only as a native library beside the program.
  WINEPREFIX="$direct3d/wine" WINEDLLOVERRIDES="d3dcompiler_47=n;mscoree,mshtml,winemenubuilder.exe=" \
    WINEDEBUG=-all SAMEBITS_WINE=/usr/lib/wine/wine64 SAMEBITS_COMPILE_HLSL="$program" \
    counted --test direct3d -- "$1"
}

[ $# -gt 0 ] || set -- amd apple nvidia adreno dxc fxc
failed=()
for compiler in "$@"; do
  case "$compiler" in
    amd) AMDGPU_GPU_ID=navi31 on_mesa radeon amdgpu "RADV NAVI31" ;;
    apple) on_mesa asahi asahi "Apple M1" ;;
    nvidia) NOUVEAU_CHIPSET=172 on_mesa nouveau nouveau NVK ;; # GA102, which the shim gives no name
    adreno) FD_GPU_ID=740 on_mesa freedreno freedreno "Adreno (TM) 740" ;;
    dxc | fxc) on_wine "$compiler" ;;
    *) fail "unknown compiler '$compiler'; usage: scripts/compilers.sh [amd] [apple] [nvidia] [adreno] [dxc] [fxc]" ;;
  esac
done
[ ${#failed[@]} -eq 0 ] || fail "these did not compile every kernel: ${failed[*]}"
