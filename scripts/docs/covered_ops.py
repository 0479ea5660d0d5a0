"""The page of PyTorch's ops under `exact()`, from the tables that route them."""

from collections import defaultdict
from pathlib import Path

from what_runs_where import table

from samebits.torch._exact import keys, routing

TITLES = {
    "pointwise": "Elementwise",
    "activations": "Activations",
    "reductions": "Reductions, scans, softmax and LayerNorm",
    "products": "Products",
    "recurrent": "Recurrent layers",
    "attention": "Attention",
    "norms": "Other norms and activations",
    "convolutions": "Convolutions",
    "pooling": "Pools",
    "resampling": "Interpolation and padding",
    "indexing": "Scatters and embeddings",
    "sorting": "Order",
    "losses": "Losses, and gradient scaling",
    "draws": "Random numbers",
    "conversions": "Types and ranges",
    "primitives": "Types and ranges",
}

PAGE = """\
# PyTorch's ops under `exact()`

These are the ops of PyTorch {version} that [`exact()`](exact.md) knows, by their names in
aten, its library of kernels. An error names an op in the same way. Each comes with its gradient,
and its in-place, `out=` and `_foreach` forms.

Many functions are not ops of their own: PyTorch makes `matmul`, `conv2d`, `layer_norm` or
`cross_entropy` of those below. [Any other op is refused](exact.md#when-an-op-is-refused), unless
it has only integers.

## Computed by samebits

They take f32, bf16 and f16, on every [backend](glossary.md#backend).
[The numerics](numerics.md#pytorchs-ops) give their rules.

{computed}

These also take f64, and so do the ops that are made of them alone, such as `cumsum` and `var`:
{doubles}.

## Left to PyTorch

These move, compare or describe bits, so each has one right result: {moves}.

These only call other ops: {loops}.
"""


def listed(names: set[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names, key=lambda it: (it.lstrip("_"), it)))


def page(root: Path) -> str:
    import torch

    sources = {
        it.stem: it.read_text("utf-8").split() for it in (root / "python/src/aten").glob("*.rs")
    }
    words = {name: {word.strip(",);[]") for word in text} for name, text in sources.items()}
    families: dict[str, set[str]] = defaultdict(set)
    for op in keys.ops_named(name for name in keys.op_names() if name.startswith("aten::")):
        kind, name = routing.kind_of(op), keys.name_of(op).removesuffix("_")
        if composition := routing.own_composition(op):
            families[composition.family].add(name)
        if kind == "native":
            # A kernel's name stands in quotes in its file, but for the plain functions' list.
            files = [it for it in TITLES if any(f'"{name}"' in word for word in words.get(it, ()))]
            families[files[0] if files else "pointwise"].add(name)
        elif kind in ("move", "loop") and not name.endswith("_copy") and "foreach" not in name:
            families[kind].add(name)
    rows: dict[str, set[str]] = defaultdict(set)
    for family, title in TITLES.items():
        rows[title] |= {name for name in families[family] if "backward" not in name}
    return PAGE.format(
        version=".".join(torch.__version__.split(".")[:2]),
        computed=table(["Kind", "Ops"], ([title, listed(names)] for title, names in rows.items())),
        doubles=listed(families["doubles"]),
        moves=listed(families["move"]),
        loops=listed(families["loop"] - set().union(*rows.values())),
    )
