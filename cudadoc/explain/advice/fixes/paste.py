"""Checks that a line to paste is Python, and that each name that it reads exists where it is to be pasted."""

from __future__ import annotations

import builtins

from ....program.source import syntax
from ....program.source.usage import parameters_of, reads_and_binds, usage
from ..facts import Facts
from .edits import Edit

_IMPORTS = {
    "torch": "import torch",
    "nn": "from torch import nn",
    "np": "import numpy as np",
    "os": "import os",
    "shutil": "import shutil",
    "Image": "from PIL import Image",
    "torchvision": "import torchvision",
    "AutoTokenizer": "from transformers import AutoTokenizer",
}


def pasteable(facts: Facts, edits: list[Edit]) -> list[Edit]:
    """Adds the imports that the edits lack. Returns no edit if one would fail, since half a fix can hide a bug."""
    checked = []
    for edit in edits:
        missing = missing_names(facts, edit)
        if missing is None or not missing <= _IMPORTS.keys():
            return []
        checked.append(edit._replace(code="\n".join([*(_IMPORTS[name] for name in sorted(missing)), edit.code])))
    return checked


def first_pasteable(facts: Facts, *options: list[Edit]) -> list[Edit]:
    return next((edits for edits in options if pasteable(facts, edits)), [])


def missing_names(facts: Facts, edit: Edit) -> set[str] | None:
    """Returns the names that an edit reads and that do not exist at its place, or None if it is not Python."""
    tree = syntax.parse(edit.code) or syntax.parse(f"{edit.code}\n    pass")  # a header alone does not parse
    if tree is None:
        return None
    reads = usage(tree.body).reads - set(vars(builtins))
    if edit.placement == "replace" and edit.statement:
        reads -= reads_and_binds(edit.statement.node)[0]
    return {name for name in reads if not _exists(facts, name, edit)}


def _exists(facts: Facts, name: str, edit: Edit) -> bool:
    bindings, at = facts.bindings, edit.statement
    if at is None:
        return name in facts.variables
    inside = (each for each in at.document.statements if at.line <= each.line <= (edit.last_line or 0))
    if edit.placement == "after" and any(bindings.rebinds(each, name) for each in inside):
        return True
    if bindings.definition(name, at):
        return True
    if owner := at.function_owning(name):
        return owner is not at.function or name in parameters_of(owner.node)
    # It may come from `import *`, or from a cell that ran before cudadoc was loaded, but not from a later line.
    return name in facts.variables and bindings.definition(name) is None
