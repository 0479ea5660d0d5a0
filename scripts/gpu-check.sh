#!/usr/bin/env bash
# Builds a folder that checks a GPU, and prints its path.
#
#   scripts/gpu-check.sh [FOLDER]
#
# Copy it to the machine with the GPU, and run `python3 FOLDER/check.py --report FILE` there. That needs
# PyTorch and NumPy, but no Rust, no pytest and no network. See docs/cuda-check.md.
set -euo pipefail

fail() {
  echo "error: $*" >&2
  exit 2
}

[ $# -le 1 ] && [[ "${1:-}" != -* ]] || fail "usage: scripts/gpu-check.sh [FOLDER]"
command -v cargo >/dev/null || fail "cargo is missing; install Rust from https://rustup.rs"
python3 -m pip --version >/dev/null 2>&1 || fail "pip is missing; install Python 3 with pip"

root=$(CDPATH='' cd "$(dirname "$0")/.." && pwd)
mkdir -p -- "${1:-$root/dist}" || fail "the folder ${1:-$root/dist} cannot be created"
folder=$(CDPATH='' cd -- "${1:-$root/dist}" && pwd)
cd "$root"
source scripts/build-folder.sh
# The caller's flags could tie the code to this machine's processor.
unset RUSTFLAGS CARGO_ENCODED_RUSTFLAGS CARGO_BUILD_TARGET

staged=$(mktemp -d "$folder/partial.XXXXXX")
trap 'rm -rf "$staged"' EXIT
pip=(python3 -m pip --quiet --disable-pip-version-check)
{
  cargo build --locked --release --bin samebits
  cp "$CARGO_TARGET_DIR/release/samebits" "$staged"
  MATURIN_PEP517_ARGS="--locked --profile release" "${pip[@]}" wheel --no-deps -w "$staged/wheels" .
  # All are pure Python. pytest needs the last two on Python 3.10, whichever Python runs pip here.
  "${pip[@]}" download --only-binary :all: --platform any --python-version 3.10 -d "$staged/wheels" \
    "$(grep '^pytest==' python/tests/requirements.txt)" exceptiongroup tomli
  python3 -m zipfile -c "$staged/tests.zip" pyproject.toml python/tests/*.py benches/card.py
  cp python/tests/check.py "$staged"
} >&2

bytes=$(find "$staged" -type f -exec cat {} + | wc -c)
[ "$bytes" -lt 50000000 ] || fail "the check has $bytes bytes: 50 MB or more"
# Only files of these names are replaced. check.py unpacks the wheels that the list names.
(cd "$staged/wheels" && ls) >"$staged/wheels.txt"
mv -f "$staged"/wheels/* "$staged"/{samebits,tests.zip,wheels.txt,check.py} "$folder"

echo "$((bytes / 1000)) kB. On the machine with the GPU: python3 check.py --report FILE" >&2
echo "$folder"
