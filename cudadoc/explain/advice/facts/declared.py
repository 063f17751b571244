"""What the user has declared: the names and number of the classes, and the values that mean "no label"."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ....program.adapters import datasets
from ....program.objects import peek
from ....program.source.nodes import argument, called
from .basic import BasicFacts
from .names import PLACEHOLDER, words
from .size import Size

_CLASS_NAMES = re.compile(r"(?i)class|label|categor|tag|species|breeds|emotions|intents")
_CLASS_COUNT = re.compile(r"(?i)(n|num|nb|number_of)_?(class|classes|labels|tags|categories)")
_MARKER = words("ignored?|void|pad|padding|unlabell?ed|nodata|missing|unknown|unk")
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
        """Lists the names that are a tool's own files or folders."""
        return [name for name in self.numbers.values() if name.startswith(".") or name in ("__MACOSX", "__pycache__")]


def declared_classes(facts: BasicFacts, size: Size | None) -> list[Classes]:
    """Finds the lists of names that could be this data's: they name its values, or are as many as the outputs."""
    found = [each for each in _class_lists(facts, size) if each.count > 1]
    fitting = [each for each in found if each.numbers.keys() >= set(facts.numbers) or each.count == facts.bound]
    return sorted(fitting, key=lambda each: facts.distance(each.path))


def declared_count(facts: BasicFacts) -> tuple[str, int] | None:
    """Returns a variable such as `num_classes` that is large enough for the bad values."""
    counts = facts.namespace.constants.items()
    return next(((name, n) for name, n in counts if _CLASS_COUNT.fullmatch(name) and n > facts.largest), None)


def marker_declaration(facts: BasicFacts, value: int, classes: list[Classes], is_class: bool) -> str | None:
    """Returns a clause that says where the program calls this value padding, void or a placeholder."""
    for statement, call in facts.bindings.calls:
        given = argument(call, None, "ignore_index", "ignore_label", "void_label")
        if facts.bindings.number(given, statement) == value:
            return f"`{called(call)}` ignores it at {statement.where}"
    for name, constant in facts.namespace.constants.items():
        is_related = value < 0 or value == 255 or name in facts.names_on_the_way or is_class
        if constant == value and is_related and (_MARKER.search(name) or (value < 0 and PLACEHOLDER.search(name))):
            return f"it is `{name}`"
    for each in classes:
        if _MARKER.search(name := each.numbers.get(value, "")) and "unk" not in name.lower():
            return f"`{each.path}` calls it {name!r}"
    return None


def _class_lists(facts: BasicFacts, size: Size | None) -> Iterator[Classes]:
    held = dict(facts.namespace.others)
    counted = re.findall(r"len\(([\w.]+)\)", size.code) if size else []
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
