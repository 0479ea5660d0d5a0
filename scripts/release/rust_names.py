"""`rust_names.py FOLDER` prints one small function for each documented name in rustdoc's JSON.

Each function compiles only while its name keeps its meaning. The compiler judges that, so it does
not matter which crate holds an item.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]
FORMAT = 57
# Of the traits that the compiler implements by itself, only Send and Sync are promised.
UNPROMISED = "Freeze RefUnwindSafe StructuralPartialEq Unpin UnsafeUnpin UnwindSafe".split()


def tagged(value: Json | str) -> tuple[str, Any]:
    """The variant and the contents of a serialized enum."""
    return (value, None) if isinstance(value, str) else next(iter(value.items()))


def angled(parts: list[str]) -> str:
    return f"<{', '.join(parts)}>" if parts else ""


class Crate:
    def __init__(self, file: Path) -> None:
        self.json = json.loads(file.read_text())
        if self.json["format_version"] != FORMAT:
            raise SystemExit(f"error: {file} is not in rustdoc's format {FORMAT}; use Rust 1.95")

    def __getitem__(self, number: int) -> Json:
        item: Json = self.json["index"][str(number)]
        return item

    def origin(self, number: int) -> tuple[str, ...]:
        """Where an item is defined, which is how one crate knows another's."""
        return tuple(self.json["paths"][str(number)]["path"])


class Printer:
    """Spells one crate's types as a user would."""

    def __init__(self, crate: Crate, public: dict[tuple[str, ...], str], owner: str = "") -> None:
        self.crate, self.public, self.owner = crate, public, owner

    def path(self, path: Json, elided: str = "'_", more: tuple[str, ...] = ()) -> str:
        origin = self.crate.origin(path["id"])
        is_standard = origin[0] in ("core", "alloc", "std")
        name = f"std::{origin[1]}::{origin[-1]}" if is_standard else self.public[origin]
        kind, arguments = tagged(path["args"] or "none")
        if kind == "parenthesized":
            inputs = ", ".join(map(self.type, arguments["inputs"]))
            return f"{name}({inputs}) -> {self.type(arguments['output'])}"
        parts = []
        if arguments:
            for kind, value in map(tagged, arguments["args"]):
                is_type = kind == "type"
                parts.append(self.type(value, elided) if is_type else value.replace("'_", elided))
            for each in arguments["constraints"]:
                equal = each["binding"]["equality"]["type"]
                parts.append(f"{each['name']} = {self.type(equal, elided)}")
        return name + angled([*parts, *more])

    def bounds(self, bounds: list[Json], elided: str = "'_") -> str:
        return " + ".join(
            self.path(value["trait"], elided) if kind == "trait_bound" else value
            for kind, value in map(tagged, bounds)
        )

    def type(self, spelled: Json | None, elided: str = "'_") -> str:
        """`elided` takes the place of lifetimes that are left out."""
        kind, value = tagged(spelled or {"tuple": []})
        match kind:
            case "primitive" | "generic":
                return self.owner if value == "Self" else str(value)
            case "resolved_path":
                return self.path(value, elided)
            case "borrowed_ref":
                mutable = "mut " * value["is_mutable"]
                return f"&{value['lifetime'] or elided} {mutable}{self.type(value['type'], elided)}"
            case "slice":
                return f"[{self.type(value, elided)}]"
            case "array":
                return f"[{self.type(value['type'], elided)}; {value['len']}]"
            case "tuple":
                return f"({''.join(self.type(each, elided) + ',' for each in value)})"
            case "dyn_trait":
                return f"dyn {' + '.join(self.path(each['trait']) for each in value['traits'])}"
            case "impl_trait":
                return f"impl {self.bounds(value, elided)}"
        raise NotImplementedError(spelled)

    def function(self, scopes: list[Json], inputs: list[str], output: str, body: str) -> str:
        """`scopes` are the generics that it takes over. Its arguments are `a0` and so on."""
        lifetimes, types, conditions = ["'this"] if "'this" in "".join(inputs) else [], [], []
        for scope in scopes:
            for parameter in scope["params"]:
                name, (kind, value) = parameter["name"], tagged(parameter["kind"])
                if kind == "lifetime":
                    lifetimes.append(name)
                elif not value["is_synthetic"]:
                    types.append(f"{name}: {self.bounds(value['bounds'])}".removesuffix(": "))
            for condition in (each["bound_predicate"] for each in scope["where_predicates"]):
                bounds = self.bounds(condition["bounds"])
                conditions.append(f"{self.type(condition['type'])}: {bounds}")
        arguments = ", ".join(f"a{index}: {each}" for index, each in enumerate(inputs))
        where = f" where {', '.join(conditions)}" if conditions else ""
        return f"fn f{angled(lifetimes + types)}({arguments}) -> {output}{where} {{ {body} }}"

    def call(self, callee: str, function: Json, scopes: list[Json]) -> str:
        names = [name for name, _ in function["sig"]["inputs"]]
        types = [spelled for _, spelled in function["sig"]["inputs"]]
        inputs, elided = list(map(self.type, types)), "'_"
        if names[:1] == ["self"] and "borrowed_ref" in types[0]:
            elided = "'this"
            inputs[0] = self.type(types[0], elided)
        body = f"{callee}({', '.join(f'a{index}' for index in range(len(inputs)))})"
        output = self.type(function["sig"]["output"], elided)
        code = self.function([*scopes, function["generics"]], inputs, output, body)
        return "const " * bool(function["header"]["is_const"]) + code


def exports(crates: dict[str, Crate], crate: Crate, module: int, path: str) -> Iterator[Any]:
    """Each public path under a module, its origin, and the item with its crate if that is ours."""
    for member in map(crate.__getitem__, crate[module]["inner"]["module"]["items"]):
        use = member["inner"].get("use", member)
        name, origin = f"{path}::{use['name']}", crate.origin(use["id"])
        home = crates.get(origin[0])
        numbers = home.json["paths"].items() if home else ()
        number = next((key for key, each in numbers if tuple(each["path"]) == origin), None)
        item = home[number] if home and number else None
        yield name, origin, home, item
        if home and item and "module" in item["inner"]:
            yield from exports(crates, home, item["id"], name)


def fields(printer: Printer, numbers: list[int | None]) -> dict[str, str]:
    items = [printer.crate[number] for number in numbers if number is not None]
    return {item["name"]: printer.type(item["inner"]["struct_field"]) for item in items}


def literal(printer: Printer, path: str, shape: Json | str, scope: Json) -> str:
    """Makes a struct or a variant, which a new field would prevent."""
    kind, value = tagged(shape)
    types = fields(printer, value if kind == "tuple" else value["fields"] if value else [])
    values = ", ".join(f"{name}: a{index}" for index, name in enumerate(types))
    if kind == "tuple":
        path += f"({', '.join(f'a{name}' for name in types)})"
    elif value:
        path += f" {{ {values} }}"
    return printer.function([scope], list(types.values()), printer.owner, path)


def contents(printer: Printer, path: str, item: Json) -> Iterator[tuple[str, str]]:
    """Of a struct or an enum."""
    kind, inner = tagged(item["inner"])
    scope, is_closed = inner["generics"], "non_exhaustive" not in item["attrs"]
    if kind == "enum":
        variants = list(map(printer.crate.__getitem__, inner["variants"]))
        for variant in variants:
            name = f"{path}::{variant['name']}"
            yield name, literal(printer, name, variant["inner"]["variant"]["kind"], scope)
        if is_closed and not inner["has_stripped_variants"]:
            arms = " | ".join(f"{path}::{variant['name']} {{ .. }}" for variant in variants)
            body = f"match a0 {{ {arms} => () }}"
            yield path, printer.function([scope], [printer.owner], "()", body)
        return
    form, shape = tagged(inner["kind"])
    numbers = shape if form == "tuple" else shape["fields"] if shape else []
    for name, spelled in fields(printer, numbers).items():
        inputs, body = [f"&mut {printer.owner}"], f"&raw mut a0.{name}"
        yield f"{path}::{name}", printer.function([scope], inputs, f"*mut {spelled}", body)
    if is_closed and None not in numbers and not (form == "plain" and shape["has_stripped_fields"]):
        yield path, literal(printer, path, inner["kind"], scope)


def implemented(printer: Printer, path: str, block: Json) -> Iterator[tuple[str, str]]:
    """The methods and constants of an `impl` block, or else that its trait is implemented."""
    owner, scopes = printer.type(block["for"]), [block["generics"]]
    printer = Printer(printer.crate, printer.public, owner)
    items = map(printer.crate.__getitem__, block["items"])
    members = [(item["name"], *tagged(item["inner"])) for item in items]
    if trait := block["trait"]:
        types = tuple(
            f"{name} = {printer.type(inner['type'])}"
            for name, kind, inner in members
            if kind == "assoc_type"
        )
        name = printer.crate.origin(trait["id"])[-1]
        if name not in UNPROMISED:
            output = f"impl {printer.path(trait, more=types)}"
            yield f"{path}: {name}", printer.function(scopes, [owner], output, "a0")
        return
    for name, kind, inner in members:
        member = f"<{owner}>::{name}"
        if kind == "function":
            yield f"{path}::{name}", printer.call(member, inner, scopes)
        else:
            output = printer.type(inner["type"], "'static")
            yield f"{path}::{name}", printer.function(scopes, [], output, member)


def uses(printer: Printer, path: str, item: Json) -> Iterator[tuple[str, str]]:
    kind, inner = tagged(item["inner"])
    if kind == "module":
        return
    if kind == "function":
        yield path, printer.call(path, inner, [])
        return
    scope = inner["generics"]
    printer.owner = path + angled([each["name"] for each in scope["params"]])
    if kind == "type_alias":
        yield path, printer.function([scope], [printer.type(inner["type"])], printer.owner, "a0")
        return
    if kind == "trait":
        # Our traits are sealed, and hold only constants.
        for member in map(printer.crate.__getitem__, inner["items"]):
            name, output = member["name"], printer.type(member["inner"]["assoc_const"]["type"])
            yield f"{path}::{name}", f"fn f<T: {path}>() -> {output} {{ T::{name} }}"
    else:
        yield from contents(printer, path, item)
    for number in inner["implementations" if kind == "trait" else "impls"]:
        block = printer.crate[number]["inner"]["impl"]
        if not block["blanket_impl"] and not block["is_negative"]:
            yield from implemented(printer, path, block)


def listing(folder: Path) -> str:
    """A line for each function, which ends in its name. The folder has JSON for all our crates."""
    crates = {file.stem: Crate(file) for file in folder.glob("samebits*.json")}
    root = crates["samebits"]
    found = list(exports(crates, root, root.json["root"], "samebits"))
    public = {origin: path for path, origin, _, _ in found}
    lines = {(path, f"use {path};") for path, *_ in found}
    for path, _, crate, item in found:
        if item:
            lines.update(uses(Printer(crate, public), path, item))
    text = "\n".join(f"const _: () = {{ {code} }}; // `{name}`" for name, code in sorted(lines))
    return text.replace("&'_ ", "&").replace(" -> () {", " {")


if __name__ == "__main__":
    print(listing(Path(sys.argv[1])))
