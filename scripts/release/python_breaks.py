"""`python_breaks.py OLD NEW` prints each change that could break a user of the Python package.

OLD and NEW are folders that hold it. Its source is read and never run.
"""

import re
import sys

import griffe

# A class method serves wherever a method did. The rest are hooks for PyTorch, not for users.
HARMLESS = {"self", "cls", "extra_repr", "get_extra_state", "set_extra_state"}


def public_name(path: str) -> str:
    """Without the private modules that define it. A constructor has its class's name."""
    return re.sub(r"\._[a-z]\w*|\.__init__$", "", path)


old, new = (
    griffe.load("samebits", search_paths=[folder], allow_inspection=False, resolve_aliases=True)
    for folder in sys.argv[1:]
)
for breakage in griffe.find_breaking_changes(old, new):
    subject = getattr(breakage.old_value, "name", "") or getattr(breakage.new_value, "name", "")
    if subject not in HARMLESS:
        print(f"`{public_name(breakage.obj.path)}`: {breakage.kind.value}: {subject}")
