"""Tokenizers and word lists, and which of them the failing table is meant for."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ....program.adapters import transformers
from ....program.objects import peek
from ....program.source.nodes import variable_of
from ....support import faults
from .basic import BasicFacts
from .names import POSITIONS, SEGMENTS
from .namespace import NamespaceIndex
from .size import Size

_WORDS_TO_IDS = re.compile(r"(?i)(vocab\w*|stoi|w2i|(word|tok|token|char|ch)s?_?(2|to)_?i\w*)\W*$")
_IDS_TO_WORDS = re.compile(r"(?i)(vocab\w*|itos|i2w|i(d|dx|ndex|x)_?(2|to)_?(word|tok|char|ch)\w*)\W*$")
_MAX_WORDS = 300_000
_MAX_VOCABULARIES = 6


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


def find_vocabularies(namespace: NamespaceIndex) -> list[Vocabulary]:
    found = (_tokenizer(path, value) or _word_list(path, value) for path, value in namespace.others)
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


def _tokenizer(path: str, value: Any) -> Vocabulary | None:
    found = transformers.token_lookup(value)
    return Vocabulary(path, found.size_code.format(path), found.base_size, found.text) if found else None


def _word_list(path: str, value: Any) -> Vocabulary | None:
    if type(value) is list and value and type(value[0]) is str and _IDS_TO_WORDS.search(path):
        return Vocabulary(path, f"len({path})", len(value), value.__getitem__, False)
    if not peek.is_a(value, dict) or not 0 < dict.__len__(value) <= _MAX_WORDS:
        return None
    key, item = next(iter(dict.items(value)))
    if type(key) is int and type(item) is str and _IDS_TO_WORDS.search(path):
        return Vocabulary(path, f"max({path}) + 1", dict.__len__(value), lambda n: dict.get(value, n), False)
    if type(key) is str and type(item) is int and _WORDS_TO_IDS.search(path):
        return Vocabulary(path, f"max({path}.values()) + 1", dict.__len__(value), _inverse(value), False)
    return None


def _inverse(ids: dict[str, int]) -> Callable[[int], object]:
    """Returns a lookup from ids to words. It searches near the id and at both ends, where special words lie."""
    words: list[str] = []

    def lookup(number: int) -> object:
        if not words:
            words.extend(dict.keys(ids))
        nearby = words if len(words) < 200 else [*words[max(number - 8, 0) : number + 8], *words[:8], *words[-8:]]
        return next((word for word in nearby if type(found := dict.get(ids, word)) is int and found == number), None)

    return lookup
