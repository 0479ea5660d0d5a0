"""The page of kernels, ops and elementwise functions, from the Rust source and the golden cases."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

BACKENDS = {
    "reference": "core/src/reference",
    "cpu": "backends/src/cpu",
    "wgpu": "backends/src/webgpu",
    "cuda": "backends/src/cuda",
}
KINDS = {
    "Floats": ["Floats"],
    "Integers": ["Integers", "IntegersAndBool"],
    "Bool": ["IntegersAndBool"],
}
"""Each column of the functions' table, with the kinds of formula that serve it."""

PAGE = """\
# What runs where

Every op runs on all four [backends](glossary.md#backend), since ops are built from the kernels
below and each backend has them all.

**No real GPU has run any of it.** `wgpu` has run on
[software adapters](glossary.md#software-adapter), and `cuda` on [an emulator](cuda-emulator.md).
[Conformance](conformance.md#what-has-run) lists them, and
[the CUDA page](cuda.md#name-your-chips-profile) says which products use which card's tensor cores.

## Kernels

These are the methods of the `Backend` trait that compute. Each link leads to a backend's code.

{kernels}

## Ops

These are the ops that a [case file](case-files.md#ops) can name. `samebits conform` runs
{total:,} cases on each backend: those counted here, and {random} with random shapes and options.

{ops}

## Elementwise functions

Each is one formula, which all backends share. [In Rust](tensors.md#expressions) they are
operators and methods of tensors.

{functions}
"""


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def between(path: Path, start: str, end: str) -> str:
    text = path.read_text(encoding="utf-8")
    first = text.index(start)
    return text[first : text.index(end, first)]


def kernel_link(root: Path, folder: str, kernel: str) -> str:
    """To the file of the function that the backend's method hands its op to."""
    backend = root / folder / "mod.rs"
    methods = between(backend, "impl Backend for", "\n}")
    method = re.search(rf"fn {kernel}\(.*?\n    }}", methods, re.DOTALL)
    if method is None:
        return "from other kernels"
    files = sorted((root / folder).rglob("*.rs"))
    found = [backend]
    if call := re.search(r"\b(?:recorder|self)\.(?!record\()(\w+)\(", method[0]):
        found = [each for each in files if f"fn {call[1]}(" in each.read_text(encoding="utf-8")]
    elif call := re.search(r"\b([a-z_]+)::\w+\((?!\|)", method[0]):
        module = backend.parent / call[1]
        found = [each for each in files if each in (module.with_suffix(".rs"), module / "mod.rs")]
    path = next((each for each in found if each != backend), backend)
    return f"[yes](../{path.relative_to(root).as_posix()})"


def kernels(root: Path) -> str:
    trait = between(root / "core/src/backend.rs", "pub trait Backend", "\n}")
    methods = re.findall(r"/// (.*)\n +fn (\w+)\(&self, op: Checked<op::(?!Upload)", trait)
    return table(
        ["Kernel", "Does", *(f"`{name}`" for name in BACKENDS)],
        (
            [f"`{name}`", does, *(kernel_link(root, each, name) for each in BACKENDS.values())]
            for does, name in methods
        ),
    )


def ops(root: Path, cases: Sequence[str]) -> str:
    listed = between(root / "conformance/src/case/ops.rs", "const OPS", "\n];")
    counts = Counter(case.partition("-")[0] for case in cases)
    names = re.findall(r"^    (\w+)\(", listed, re.MULTILINE)
    if strays := counts.keys() - set(names):
        raise ValueError(f"the names of some cases start with no op: {sorted(strays)}")
    return table(["Op", "Cases"], ([f"`{name}`", str(counts[name])] for name in names))


def functions(root: Path) -> str:
    listed = between(root / "engine/src/graph/pointwise.rs", "\npointwise! {", "\n}")
    rows = []
    for name, formulas in re.findall(r" fn (\w+) \[(.*?)\n    }", listed, re.DOTALL):
        has = set(re.findall(r"(\w+) =>", formulas))
        rows.append([f"`{name}`", *("yes" if has & set(each) else "no" for each in KINDS.values())])
    return table(["Function", *KINDS], rows)


def page(root: Path) -> str:
    golden = (root / "tests/fixtures/golden.txt").read_text(encoding="utf-8")
    cases = [line.split()[0] for line in golden.splitlines()]
    # A random case may take another op than the one in its name.
    fixed = [case for case in cases if "-random-" not in case]
    return PAGE.format(
        kernels=kernels(root),
        total=len(cases),
        random=len(cases) - len(fixed),
        ops=ops(root, fixed),
        functions=functions(root),
    )
