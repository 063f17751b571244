"""The objects that give numbers their names: lists of classes, dicts of words, and tokenizers."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..support import faults
from .adapters import transformers
from .objects import peek

_MAX_CLASSES = 30_000
_MAX_WORDS = 300_000


@dataclass
class Classes:
    path: str
    numbers: dict[int, str]  # the name of each class
    is_used: bool = True  # the labels or the size are made from it, or a library declares it

    @property
    def count(self) -> int:
        return len(self.numbers)

    @property
    def hidden(self) -> list[str]:
        """Lists the names that are a tool's own files or folders."""
        return [name for name in self.numbers.values() if name.startswith(".") or name in ("__MACOSX", "__pycache__")]


def numbered_names(value: Any) -> dict[int, str]:
    """Returns the name of each number, if a value is a list of different names or a dict that numbers them."""
    if peek.package_of(type(value)) == "numpy" and peek.class_name(value) == "ndarray" and value.ndim == 1:
        value = value.tolist() if value.size <= _MAX_CLASSES else None  # an encoder's classes_
    if type(value) in (list, tuple) and len(value) <= _MAX_CLASSES and set(map(type, value)) == {str}:
        return dict(enumerate(value)) if len(set(value)) == len(value) else {}
    numbered = _numbering(value) if type(value) is dict and len(value) <= _MAX_CLASSES else {}
    return {} if numbered.get(0) == "LABEL_0" else numbered  # the names that a model has when none were given


def _numbering(value: Any) -> dict[int, str]:
    """Reads a dict from names to numbers, or from numbers to names. One of settings or counts gives none."""
    pairs = [pair[::-1] if type(pair[0]) is str else pair for pair in dict.items(value)]
    numbered = dict(pairs) if all(type(number) is int and type(name) is str for number, name in pairs) else {}
    return numbered if numbered and max(numbered) - min(numbered) <= 2 * len(numbered) else {}


@dataclass
class Vocabulary:
    path: str
    size_code: str  # an expression for the number of rows that its ids need
    base_size: int  # before any tokens were added
    lookup: Callable[[int], object]
    is_used: bool  # the ids or the size are made from it
    is_tokenizer: bool = False

    def text(self, number: int) -> str | None:
        found = None
        if number >= 0:
            with faults.may_fail("looking up a token"):  # tokenizers raise anything from KeyError to OverflowError
                found = self.lookup(number)
        return found if type(found) is str else None


def as_vocabulary(path: str, value: Any, is_used: bool) -> Vocabulary | None:
    """Reads a tokenizer, or a dict that numbers words. A list of words counts only if the ids are made from it."""
    if found := transformers.token_lookup(value):
        return Vocabulary(path, found.size_code.format(path), found.base_size, found.text, is_used, is_tokenizer=True)
    if not peek.is_a(value, dict) or not 1 < dict.__len__(value) <= _MAX_WORDS:
        is_alphabet = is_used and type(value) is list and len(value) <= _MAX_WORDS and _are_single_words(value)
        return Vocabulary(path, f"len({path})", len(value), value.__getitem__, is_used) if is_alphabet else None
    texts = _numbering(value)
    size_code = f"max({path}.values()) + 1" if str in map(type, dict.keys(value)) else f"max({path}) + 1"
    is_numbering = len(texts) == dict.__len__(value) and max(texts) <= 2 * len(texts)
    return Vocabulary(path, size_code, len(texts), texts.get, is_used) if is_numbering else None


def _are_single_words(items: list[Any]) -> bool:
    """Says whether a list could be a vocabulary, unlike one of texts or of paths."""
    is_text = set(map(type, items)) == {str}
    return is_text and len(set(items)) == len(items) and not any(re.search(r"\w[ ./]\w", word) for word in items[:20])
