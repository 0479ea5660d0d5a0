"""The page of the Python package's public names. Its source is read and never run."""

import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import griffe

MODULES = [
    "samebits",
    "samebits.recipe",
    "samebits.torch",
    "samebits.jax",
    "samebits.jax.flax",
    "samebits.debug",
    "samebits.testing",
]
WIDTH = 100

INTRODUCTION = """\
# Python reference

The public names of the package, with their docstrings. [Python](python.md), [PyTorch](pytorch.md),
[JAX](jax.md) and [Debugging](debugging.md) show how to use them, and [the glossary](glossary.md)
explains the terms. Arguments named `**upstream` take TransformerEngine's other options, which are
[ignored or refused](porting.md#what-differs).
"""


def signature(name: str, parameters: Iterable[Any]) -> str:
    kinds, parts = griffe.ParameterKind, list[str]()
    for each in parameters:
        if each.name == "self" or each.name.startswith("_"):
            continue
        if each.kind is kinds.keyword_only and not any(part.startswith("*") for part in parts):
            parts.append("*")
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(each.kind, "")
        default = "" if stars or each.default is None else f"={each.default}"
        parts.append(f"{stars}{each.name}{default}")
    text = f"{name}({', '.join(parts)})"
    return textwrap.fill(text, WIDTH, subsequent_indent="    ", break_on_hyphens=False)


def docstring(member: Any) -> str:
    if member.docstring is None:
        raise ValueError(f"{member.path} is public, and has no docstring")
    return str(member.docstring.value)


def usage(name: str, member: Any) -> Iterator[str]:
    """How to call it, or else the values that it has."""
    if member.is_function:
        yield signature(name, member.parameters)
    elif member.is_class:
        members = member.all_members
        if "__init__" in members:
            yield signature(name, members["__init__"].parameters)
        elif "Enum" in map(str, member.bases):
            yield from (f"{name}.{key}" for key in member.attributes)
        # Flax makes a module's constructor from its annotated fields.
        elif fields := [each for each in member.attributes.values() if each.annotation]:
            yield signature(name, [griffe.Parameter(f.name, default=f.value) for f in fields])
        if "forward" in members:
            yield signature(f"{name}.forward", members["forward"].parameters)


def entry(module: Any, name: str) -> Iterator[str]:
    member = module[name]
    yield f"### `{module.path}.{name}`"
    if member.is_attribute and isinstance(member.value, griffe.ExprName):
        yield f"Another name for `{member.value}`."
        return
    if lines := list(usage(name, member)):
        yield "\n".join(["```text", *lines, "```"])
    yield docstring(member)
    if member.is_class:
        for key, each in sorted(member.members.items()):
            if each.docstring and not key.startswith("_"):
                yield f"`{key}`: {docstring(each)}"


def page(root: Path) -> str:
    package: Any = griffe.load("samebits", search_paths=[root / "python"], allow_inspection=False)
    parts = [INTRODUCTION.rstrip(), " · ".join(f"[`{m}`](#{m.replace('.', '')})" for m in MODULES)]
    for path in MODULES:
        module = package.modules_collection[path]
        parts += [f"## `{path}`", docstring(module)]
        for name in map(str, module.exports):
            if not module[name].is_module:
                parts += entry(module, name)
    return "\n\n".join(parts) + "\n"
