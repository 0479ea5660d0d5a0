# shellcheck shell=bash
# Sourced from the repository's root: chooses where cargo builds, and with which toolchain.

cache="${XDG_CACHE_HOME:-$HOME/.cache}/samebits"
# Outside the checkout, so that a fresh clone starts warm.
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$cache/target}"

# Cargo judges by file times, so it would take another checkout's build for this one's.
forget_other_checkouts() {
  [ "$(cat "$CARGO_TARGET_DIR/checkout" 2>/dev/null)" != "$PWD" ] || return 0
  local profile crates
  crates=$(cargo tree --locked --quiet --workspace --depth 0 --prefix none | awk 'NF { print "--package=" $1 }')
  for profile in dev release; do
    # shellcheck disable=SC2086
    cargo clean --quiet --profile "$profile" "$@" $crates
  done
  cargo clean --quiet --manifest-path tests/cuda-driver/Cargo.toml -p samebits-cuda-driver
  mkdir -p "$CARGO_TARGET_DIR"
  echo "$PWD" >"$CARGO_TARGET_DIR/checkout"
}

# build_for TARGET: lets cargo build for another machine, in a folder of its own. The standard library
# comes from rustup, or else with a whole toolchain from conda-forge.
build_for() {
  local target=$1 version=1.94.0
  local toolchain="$cache/rust-$version"
  if [ ! -d "$(rustc --print target-libdir --target "$target")" ] &&
    { [ -d "$toolchain" ] || ! rustup target add "$target" >&2; }; then
    if [ ! -d "$toolchain/lib/rustlib/$target" ]; then
      if ! command -v micromamba >/dev/null; then
        echo "error: Rust's library for $target is missing; it comes by rustup or by micromamba" >&2
        return 2
      fi
      local verb=create host
      [ ! -d "$toolchain/conda-meta" ] || verb=install
      host=$(rustc --print host-tuple)
      micromamba "$verb" -q -y -p "$toolchain" -c conda-forge --no-deps \
        "rust=$version" "rust-std-$host=$version" "rust-std-$target=$version" >&2
    fi
    PATH="$toolchain/bin:$PATH"
  fi
  CARGO_TARGET_DIR="$CARGO_TARGET_DIR/for-$target"
  forget_other_checkouts --target "$target"
}

forget_other_checkouts
