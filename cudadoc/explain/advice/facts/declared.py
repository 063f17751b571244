"""What the user has declared: the classes, the values that mean "no label", and the tokenizers and word lists."""

import ast
import itertools
import math
import re
from collections.abc import Iterator

from ....program.adapters import adapt, datasets, transformers
from ....program.objects import peek
from ....program.source import libraries
from ....program.source.flow import Hop
from ....program.source.nodes import argument, called
from ....program.vocabularies import Classes, Vocabulary, as_vocabulary, numbered_names
from .basic import BasicFacts
from .limit import Size

_LIBRARY_CLASS_LISTS = (".classes", ".classes_", ".id2label")  # of torchvision, scikit-learn and transformers
_UNLABELLED = re.compile(r"(?i)\W*(ignored?|void|pad|padding|unlabell?ed|nodata)\W*")  # as the name of a class
_MAX_VOCABULARIES = 12


def declared_classes(facts: BasicFacts, size: Size | None) -> list[Classes]:
    """Finds the lists of names that could be this data's, those that the code uses for it first.

    A list that the code does not use counts only if it is exactly as long as the outputs or the labels need.
    """
    fitting = []
    for each in _class_lists(facts, size):
        names_the_values = each.numbers.keys() >= set(facts.numbers) and each.count <= 2 * (facts.largest + 1)
        is_exact = facts.bound in (each.count, each.count - len(each.hidden)) or each.count == facts.largest + 1
        lists_samples = each.count == facts.origin.dataset_size and not each.path.endswith(_LIBRARY_CLASS_LISTS)
        if each.count > 1 and not lists_samples and (is_exact or (each.is_used and names_the_values)):
            fitting.append(each)
    return sorted(fitting, key=lambda each: (not each.is_used, facts.distance(each.path)))


def marker_declaration(facts: BasicFacts, value: int, classes: list[Classes]) -> str | None:
    """Returns a clause that says where the program treats this value as padding or void."""
    for statement, call in facts.bindings.calls:
        if facts.bindings.number(argument(call, None, "ignore_index"), statement) == value:
            return f"`{called(call)}` ignores it at {statement.where}"
    for each in classes:
        if _UNLABELLED.fullmatch(name := each.numbers.get(value, "")):
            return f"`{each.path}` calls it {name!r}"
    return None


def _used_objects(facts: BasicFacts, size: Size | None) -> set[int]:
    """Returns the id() of each object that the bad values or the size are computed from."""
    named = [Hop(size.statement, node) for node in ast.walk(size.node) if isinstance(node, ast.expr)] if size else []
    return {id(facts.bindings.value(getattr(it.node, "func", it.node), it.statement)) for it in [*facts.inputs, *named]}


def _class_lists(facts: BasicFacts, size: Size | None) -> Iterator[Classes]:
    used, held = _used_objects(facts, size), facts.namespace.others
    columns = {name for _, value in held for name in adapt(value).column_names() if type(name) is str}
    for path, value in held:
        if datasets.is_arrow_dataset(value):
            for column, names in datasets.class_label_names(value).items():
                yield Classes(f"{path}.features[{column!r}]", dict(enumerate(names)))
        elif (numbers := numbered_names(value)) and not columns.issuperset(numbers.values()):
            owner = facts.stored_at(path.rpartition(".")[0]) if "." in path else None
            in_library = owner is not None and libraries.owns(peek.module_of(type(owner)))
            is_used = id(value) in used or (in_library and path.endswith(_LIBRARY_CLASS_LISTS))
            if is_used or not in_library:  # a library keeps many other lists of names
                yield Classes(path, numbers, is_used)


def find_vocabularies(facts: BasicFacts, size: Size | None) -> list[Vocabulary]:
    """Lists the tokenizers, the dicts that number words, and the lists of words that the ids or the size come from."""
    used = _used_objects(facts, size)
    found = (as_vocabulary(path, value, id(value) in used) for path, value in facts.namespace.others)
    return list(itertools.islice(filter(None, found), _MAX_VOCABULARIES))


def vocabulary_of(facts: BasicFacts, vocabularies: list[Vocabulary]) -> Vocabulary | None:
    """Returns the tokenizer or word list that the failing table or the model's outputs stand for, if only one fits."""
    bound, code = facts.bound, facts.library_code
    if transformers.POSITION_WORDS.search(code) or transformers.TOKEN_TYPE_WORDS.search(code):
        return None
    if facts.kind == "label" and facts.limit.key != "vocab_size":
        return None
    if not facts.is_pretrained:  # the table could be for anything
        vocabularies = [each for each in vocabularies if each.is_used or facts.distance(each.path) < math.inf]
    sized = [each for each in vocabularies if abs(each.base_size - bound) <= max(4, bound // 100)]
    knowing = [each for each in vocabularies if all(map(each.text, facts.numbers))]
    knowing = [each for each in knowing if each.is_used] or knowing
    fitting = [each for each in sized if each in knowing] or knowing or sized
    fitting = [each for each in fitting if each.is_tokenizer] or fitting
    samples = [*facts.numbers[:3], 1, bound // 2, bound - 1]
    agree = len({tuple(map(each.text, samples)) for each in fitting}) == 1
    return min(fitting, key=lambda each: facts.distance(each.path)) if agree else None
