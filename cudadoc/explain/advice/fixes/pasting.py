"""Where a line can be pasted, and whether each name that it reads exists there."""

import builtins

from ....program.source.document import parse
from ....program.source.edits import Edit, before
from ....program.source.usage import parameters_of, reads_and_binds, usage
from ..facts import Facts

_IMPORTS = {
    "torch": "import torch",
    "nn": "from torch import nn",
    "np": "import numpy as np",
    "Image": "from PIL import Image",
    "torchvision": "import torchvision",
    "AutoTokenizer": "from transformers import AutoTokenizer",
}


def atop_failing_cell(facts: Facts, code: str) -> list[Edit]:
    """Adds code before the outermost statement that failed, so that no earlier cell need run again."""
    program, running = facts.bindings.program, facts.running
    if running and (function := running[-1].ancestors[-1].name):  # after an assert, its caller is not on record
        in_cell = (each for each in program.top_level if each.document is program.documents[-1])
        running += [each for each in in_cell if function in program.effects(each).reads]
    outermost = next((each.ancestors[-1] for each in running if not each.definition), None)
    return [before(outermost, code)] if outermost else []


def unused_name(facts: Facts, name: str) -> str:
    while name in facts.variables:
        name += "_"
    return name


def pasteable(facts: Facts, edits: list[Edit]) -> list[Edit]:
    """Adds the imports that the edits lack. Returns no edit if one would fail, since half a fix can hide a bug."""
    checked = []
    for edit in edits:
        missing = missing_names(facts, edit)
        if missing is None or not missing <= _IMPORTS.keys():
            return []
        checked.append(edit._replace(code="\n".join([*(_IMPORTS[name] for name in sorted(missing)), edit.code])))
    return checked


def missing_names(facts: Facts, edit: Edit) -> set[str] | None:
    """Returns the names that an edit reads and that do not exist at its place, or None if it is not Python."""
    tree = parse(edit.code) or parse(f"{edit.code}\n    pass")  # a header alone does not parse
    if tree is None:
        return None
    reads = usage(tree.body).reads - set(vars(builtins))
    if edit.placement == "replace":
        reads -= reads_and_binds(edit.statement.node)[0]
    return {name for name in reads if not _exists(facts, name, edit)}


def _exists(facts: Facts, name: str, edit: Edit) -> bool:
    bindings, at = facts.bindings, edit.statement
    inside = (each for each in at.document.statements if at.line <= each.line <= edit.last_line)
    if bindings.definition(name, at) or (
        edit.placement == "after" and any(bindings.rebinds(it, name) for it in inside)
    ):
        return True
    if owner := at.function_owning(name):
        return owner is not at.function or name in parameters_of(owner.node)
    # It may come from `import *`, or from a cell that ran before cudadoc was loaded, but not from a later line.
    return name in facts.variables and bindings.definition(name) is None
