"""`samebits run`: a script, unchanged, under `exact()`."""

import argparse
import contextlib
import os
import runpy
import sys

from ._errors import Error


def _parser() -> argparse.ArgumentParser:
    about = "Run a Python script with the same bits on every machine"
    parser = argparse.ArgumentParser(prog="samebits run", description=about, allow_abbrev=False)
    parser.add_argument("--backend", metavar="B", help="by default, where the tensors are")
    parser.add_argument(
        "--accumulate", metavar="P", default="f32", help="the profile of 16-bit products"
    )
    parser.add_argument(
        "--no-strict",
        dest="strict",
        action="store_false",
        help="let PyTorch run the ops that samebits lacks",
    )
    parser.add_argument(
        "script", nargs=argparse.PARSER, metavar="SCRIPT", help="with its own arguments"
    )
    return parser


def main(arguments: list[str]) -> int:
    """The script's own exceptions and exit status pass through."""
    options = _parser().parse_args(arguments)
    given = options.script[options.script[0] == "--" :]
    with contextlib.ExitStack() as scopes:
        try:
            if not os.path.isfile(given[0]):
                raise Error(f"there is no script {given[0]!r}")
            from .torch import exact

            scopes.enter_context(
                exact(options.backend, accumulate=options.accumulate, strict=options.strict)
            )
        except (Error, ImportError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 2
        # As Python itself sets them for a script.
        sys.argv, sys.path[0] = given, os.path.dirname(os.path.realpath(given[0]))
        runpy.run_path(given[0], run_name="__main__")
    return 0
