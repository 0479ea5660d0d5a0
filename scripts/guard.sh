#!/usr/bin/env bash
# Checks that programs written for the release still build and run. It installs its tools outside the checkout.
#
#   scripts/guard.sh [rust] [python] [page]
#
# rust builds on the oldest Rust that Cargo.toml claims, and compiles a use of each of the release's names there.
# python compares the package's names with the release's, and page checks the web page's types. By default all run.
# A break is allowed if a table in CHANGELOG.md has the name in full, as the error prints it.
set -euo pipefail
cd "$(dirname "$0")/.."

release=fc3a8bd

fail() {
  echo "error: $*" >&2
  exit 2
}

parts=("$@")
[ $# -gt 0 ] || parts=(rust python page)
for part in "${parts[@]}"; do
  [[ $part =~ ^(rust|python|page)$ ]] || fail "unknown argument '$part'; usage: scripts/guard.sh [rust] [python] [page]"
done
source scripts/build-folder.sh
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Passes on the lines that have none of the names in the changelog's tables.
unlisted() {
  { grep '^|' CHANGELOG.md | grep -o '`samebits[.:][^`]*`' || true; } >"$scratch/listed"
  grep -vFf "$scratch/listed" || true
}

fail_as_broken() {
  fail "these names differ from the release's. Restore them, or list each in CHANGELOG.md with its upgrade step"
}

# use_rust VERSION: puts that toolchain first on the path. It comes from rustup, or else from conda-forge.
use_rust() {
  local version=$1 toolchain="$cache/rust-$1"
  if [ ! -f "$toolchain/installed" ]; then
    if RUSTUP_AUTO_INSTALL=0 rustup run "$version" rustc --version >/dev/null 2>&1 ||
      rustup toolchain install "$version" --profile minimal --no-self-update; then
      toolchain=$(rustup run "$version" rustc --print sysroot)
    else
      command -v micromamba >/dev/null || fail "Rust $version is missing; it comes by rustup or by micromamba"
      micromamba create -q -y -p "$toolchain" -c conda-forge --no-deps \
        "rust=$version" "rust-std-$(rustc --print host-tuple)=$version"
      touch "$toolchain/installed"
    fi
  fi
  PATH="$toolchain/bin:$PATH"
  [[ $(rustc --version) == "rustc $version "* ]] || fail "$toolchain does not hold Rust $version"
}

# In a subshell, since it changes the toolchain.
guard_rust() (
  local oldest library
  oldest=$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' Cargo.toml)
  [[ $oldest == *.*.* ]] || oldest+=.0
  printf '\n== Rust %s, and the Rust names of the release\n' "$oldest"
  use_rust "$oldest"
  export CARGO_TARGET_DIR="$CARGO_TARGET_DIR/oldest-rust" CARGO_PROFILE_DEV_DEBUG=false
  forget_other_checkouts
  cargo check --locked --quiet --workspace --message-format json-render-diagnostics >"$scratch/built"
  library=$(grep '"kind":\["lib"\]' "$scratch/built" | grep -o '[^"]*/libsamebits-[0-9a-f]*\.rmeta')
  unlisted <tests/fixtures/release/names.rs >"$scratch/names.rs"
  if ! rustc --edition 2024 --crate-type lib --emit metadata --allow warnings --out-dir "$scratch" \
    --extern "samebits=$library" -L "dependency=${library%/*}" "$scratch/names.rs" 2>"$scratch/errors"; then
    cat "$scratch/errors" >&2
    # The compiler cuts long lines short, and with them the names.
    sed -n "s|^ *--> $scratch/names.rs:\([0-9]*\):.*|\1s,.*// ,,p|p" "$scratch/errors" |
      sort -u | sed -n -f /dev/stdin "$scratch/names.rs" | uniq >&2
    fail_as_broken
  fi
)

guard_python() {
  local griffe
  griffe=$(sed -n 's/^griffelib==//p' python/tests/requirements.txt)
  local folder="$cache/griffe-$griffe"
  printf '\n== the Python names of the release\n'
  [ -d "$folder/griffe" ] ||
    python3 -m pip install --quiet --disable-pip-version-check --target "$folder" "griffelib==$griffe"
  git archive "$release" python/samebits | tar -x -C "$scratch" ||
    fail "this needs a clone whose history has commit $release"
  PYTHONPATH=$folder python3 scripts/release/python_breaks.py "$scratch/python" python | unlisted >"$scratch/breaks"
  if [ -s "$scratch/breaks" ]; then
    cat "$scratch/breaks" >&2
    fail_as_broken
  fi
}

guard_page() {
  local typescript=7.1.2 config
  local folder="$cache/typescript-$typescript"
  local tsc="$folder/node_modules/.bin/tsc"
  printf "\n== the page's types\n"
  command -v npm >/dev/null || fail "npm is missing; it comes with Node.js"
  [ -x "$tsc" ] ||
    npm install --silent --no-audit --no-fund --ignore-scripts --prefix "$folder" "typescript@$typescript"
  for config in demos/web/types/tsconfig.*.json; do
    "$tsc" --project "$config"
  done
}

for part in "${parts[@]}"; do
  "guard_$part"
done
