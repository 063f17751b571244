"""What the user has declared: the classes, the values that mean "no label", and the tokenizers and word lists."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ....program.adapters import datasets, transformers
from ....program.objects import peek
from ....program.source.nodes import argument, called, variable_of
from ....support import faults
from .basic import BasicFacts
from .limit import Size
from .names import PLACEHOLDER, POSITIONS, SEGMENTS, words

_CLASS_NAMES = re.compile(r"(?i)class|label|categor|tag|species|breeds|emotions|intents")
_CLASS_COUNT = re.compile(r"(?i)(n|num|nb|number_of)_?(class|classes|labels|tags|categories)")
_MARKER = words("ignored?|void|pad|padding|unlabell?ed|nodata|missing|unknown|unk")
_MAX_CLASSES = 30_000
_WORDS_TO_IDS = re.compile(r"(?i)(vocab\w*|stoi|w2i|(word|tok|token|char|ch)s?_?(2|to)_?i\w*)\W*$")
_IDS_TO_WORDS = re.compile(r"(?i)(vocab\w*|itos|i2w|i(d|dx|ndex|x)_?(2|to)_?(word|tok|char|ch)\w*)\W*$")
_MAX_WORDS = 300_000
_MAX_VOCABULARIES = 6


@dataclass
class Classes:
    path: str
    numbers: dict[int, str]  # the name of each class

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
    counted = re.findall(r"len\(([\w.]+)\)", size.code) if size else []
    for path, value in facts.namespace.others:
        if datasets.is_arrow_dataset(value):
            for column, names in datasets.class_label_names(value).items():
                yield Classes(f"{path}.features[{column!r}]", dict(enumerate(names)))
        elif (path in counted or _CLASS_NAMES.search(re.split(r"[.\[]", path)[-1])) and (numbers := _numbered(value)):
            yield Classes(path, numbers)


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


@dataclass
class Vocabulary:
    path: str
    size_code: str  # an expression for the number of rows that its ids need
    base_size: int  # before any tokens were added
    lookup: Callable[[int], object]
    is_tokenizer: bool = True

    def text(self, number: int) -> str | None:
        found = None
        if number >= 0:
            with faults.may_fail("looking up a token"):  # tokenizers raise anything from KeyError to OverflowError
                found = self.lookup(number)
        return found if type(found) is str else None


def find_vocabularies(facts: BasicFacts) -> list[Vocabulary]:
    found = (_vocabulary(path, value) for path, value in facts.namespace.others)
    return list(islice(filter(None, found), _MAX_VOCABULARIES))


def vocabulary_of(facts: BasicFacts, vocabularies: list[Vocabulary], size: Size | None) -> Vocabulary | None:
    """Returns the tokenizer or word list that the failing table or the model's outputs stand for, if only one fits."""
    kind, bound, names = facts.kind, facts.bound, facts.table_words
    if POSITIONS.search(names) or SEGMENTS.search(names):
        return None
    sized = [each for each in vocabularies if abs(each.base_size - bound) <= max(4, bound // 100)]
    knowing = [each for each in vocabularies if all(map(each.text, facts.numbers))]
    used = [each for each in knowing if variable_of(each.path) in facts.names_on_the_way]
    if kind == "label" and facts.limit.key != "vocab_size":
        knowing = sized = [each for each in used if each in sized and not each.is_tokenizer]
    elif not facts.is_pretrained:
        related = {*facts.names_on_the_way, *re.findall(r"\w+", size.code if size else "")}
        # The table could be for anything, unless it is fed from the vocabulary or is near its size.
        sized = [each for each in sized if each in knowing or variable_of(each.path) in related]
        near = [each for each in knowing if each.text(2 * bound + 4) is None]
        knowing = used or near or [each for each in knowing if facts.distance(each.path) < math.inf]
    fitting = [each for each in sized if each in knowing] or knowing or sized
    fitting = [each for each in fitting if each.is_tokenizer] or fitting
    samples = [*facts.numbers[:3], 1, bound // 2, bound - 1]
    agree = len({tuple(map(each.text, samples)) for each in fitting}) == 1
    return min(fitting, key=lambda each: facts.distance(each.path)) if agree else None


def _vocabulary(path: str, value: Any) -> Vocabulary | None:
    if found := transformers.token_lookup(value):
        return Vocabulary(path, found.size_code.format(path), found.base_size, found.text)
    if type(value) is list and value and type(value[0]) is str and _IDS_TO_WORDS.search(path):
        return Vocabulary(path, f"len({path})", len(value), value.__getitem__, False)
    if not peek.is_a(value, dict) or not 0 < dict.__len__(value) <= _MAX_WORDS:
        return None
    key, item = next(iter(dict.items(value)))
    if type(key) is int and type(item) is str and _IDS_TO_WORDS.search(path):
        return Vocabulary(path, f"max({path}) + 1", dict.__len__(value), lambda n: dict.get(value, n), False)
    if type(key) is str and type(item) is int and _WORDS_TO_IDS.search(path):
        texts = {number: word for word, number in dict.items(value) if type(number) is int}
        return Vocabulary(path, f"max({path}.values()) + 1", dict.__len__(value), texts.get, False)
    return None
