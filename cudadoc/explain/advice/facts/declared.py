"""What the user has declared: the names and number of the classes, and the values that mean "no label"."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ....program.adapters import datasets
from ....program.objects import peek
from .nodes import argument, called, last_name, where, words

if TYPE_CHECKING:
    from . import Facts

_CLASS_NAMES = re.compile(r"(?i)class|label|categor|tag|species|breeds|emotions|intents")
_CLASS_COUNT = re.compile(r"(?i)(n|num|nb|number_of)_?(class|classes|labels|tags|categories)")
_MARKER = words("ignored?|void|pad|padding|unlabell?ed|nodata|missing|unknown|unk")
PLACEHOLDER = words("image|img|picture|video|audio|slot|placeholder")
_MAX_CLASSES = 30_000


@dataclass
class Classes:
    path: str
    numbers: dict[int, str]  # the name of each class
    holder: Any = None  # the dataset that lists them

    @property
    def count(self) -> int:
        return len(self.numbers)

    @property
    def hidden(self) -> list[str]:
        """Those that are a tool's own files or folders."""
        return [name for name in self.numbers.values() if name.startswith(".") or name in ("__MACOSX", "__pycache__")]


def declared_classes(facts: Facts) -> list[Classes]:
    """The lists of names that could be this data's: they name its values, or are as many as the outputs."""
    found = [each for each in _class_lists(facts) if each.count > 1]
    fitting = [each for each in found if each.numbers.keys() >= set(facts.numbers) or each.count == facts.bound]
    return sorted(fitting, key=lambda each: facts.distance(each.path))


def declared_count(facts: Facts) -> tuple[str, int] | None:
    """A variable such as `num_classes` that is large enough for the bad values."""
    names = [name for name in facts.namespace.constants if _CLASS_COUNT.fullmatch(name)]
    counts = ((name, facts.namespace.constants[name]) for name in names)
    return next((each for each in counts if each[1] > facts.largest), None)


def marker_declaration(facts: Facts, value: int) -> str | None:
    """A clause that says where the program calls this value padding, void or a placeholder."""
    for statement, call in facts.bindings.calls:
        given = argument(call, None, "ignore_index", "ignore_label", "void_label")
        if given is not None and facts.bindings.number(given, statement) == value:
            return f"`{called(call)}` ignores it at {where(statement)}"
    for name, constant in facts.namespace.constants.items():
        is_related = value < 0 or value == 255 or name in facts.names_on_the_way or facts.is_class
        if constant == value and is_related and (_MARKER.search(name) or (value < 0 and PLACEHOLDER.search(name))):
            return f"it is `{name}`"
    for classes in facts.classes:
        if _MARKER.search(name := classes.numbers.get(value, "")) and "unk" not in name.lower():
            return f"`{classes.path}` calls it {name!r}"
    return None


def blank_of(facts: Facts) -> int:
    """The class that a CTC loss takes for its blank."""
    call = facts.call
    if not call or not isinstance(call.node, ast.Call):
        return 0
    given = argument(call.node, 4 if last_name(call.node.func) == "ctc_loss" else None, "blank")
    loss = facts.bindings.value(call.node.func, call.statement)
    return int(facts.bindings.number(given, call.statement) or peek.integer(loss, "blank") or 0)


def _class_lists(facts: Facts) -> Iterator[Classes]:
    held = dict(facts.namespace.others)
    counted = re.findall(r"len\(([\w.]+)\)", facts.size.code) if facts.size and facts.role != "ctc_target" else []
    for path, value in held.items():
        if datasets.is_arrow_dataset(value):
            for column, names in datasets.class_label_names(value).items():
                yield Classes(f"{path}.features[{column!r}]", dict(enumerate(names)))
        elif (path in counted or _CLASS_NAMES.search(re.split(r"[.\[]", path)[-1])) and (numbers := _numbered(value)):
            yield Classes(path, numbers, held.get(path.rpartition(".")[0]))


def _numbered(value: Any) -> dict[int, str]:
    if peek.package_of(type(value)) == "numpy" and peek.class_name(value) == "ndarray" and value.ndim == 1:
        value = value.tolist() if value.size <= _MAX_CLASSES else None  # an encoder's classes_
    if type(value) in (list, tuple) and len(value) <= _MAX_CLASSES and set(map(type, value)) == {str}:
        return dict(enumerate(value)) if len(set(value)) == len(value) else {}
    if type(value) is not dict or len(value) > _MAX_CLASSES:
        return {}
    kinds = set(map(type, value)), set(map(type, value.values()))
    if kinds == ({str}, {int}):
        numbered = {number: name for name, number in value.items()}
    else:
        numbered = dict(value) if kinds == ({int}, {str}) else {}
    return {} if numbered.get(0) == "LABEL_0" else numbered  # the names that a model has when none were given
