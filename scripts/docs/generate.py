"""Writes the pages of docs/ that come from the source. With `--check`, it names the stale ones."""

import argparse
import sys
from pathlib import Path

import conventions
import covered_ops
import python_reference
import what_runs_where

ROOT = Path(__file__).parents[2]
PAGES = {
    "docs/conventions.md": conventions.page,
    "docs/covered-ops.md": covered_ops.page,
    "docs/python-reference.md": python_reference.page,
    "docs/what-runs-where.md": what_runs_where.page,
}
COMMAND = "python scripts/docs/generate.py"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--check", action="store_true", help="write nothing")
only_checks = parser.parse_args().check

stale = []
for name, page in PAGES.items():
    text = f"<!-- Written by `{COMMAND}`. Edit the source, not this page. -->\n\n{page(ROOT)}"
    if not only_checks:
        (ROOT / name).write_text(text, encoding="utf-8")
    elif text != (ROOT / name).read_text(encoding="utf-8"):
        stale.append(name)
if stale:
    sys.exit(f"error: {' and '.join(stale)} must be written again: run `{COMMAND}`")
