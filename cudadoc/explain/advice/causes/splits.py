"""Classes and categories that were numbered by what a folder or a split happens to hold."""

from __future__ import annotations

import itertools

from ....program.objects import peek
from ....program.source.document import Statement
from ....program.source.nodes import argument, called
from ..facts import Facts
from ..facts.declared import Classes
from ..facts.names import without_split
from ..facts.suspects import SuspectOperation
from ..fixes.edits import Edit, after, before
from ..phrases import how_many, noun, quoted, some, the_size
from ..proposal import Proposal
from .encodings import runs_from_one

_DISPOSABLE = (".ipynb_checkpoints", "__MACOSX", "__pycache__")


def hidden_class(facts: Facts) -> list[Proposal]:
    classes = next((each for each in facts.classes if each.hidden and each.count > facts.bound), None)
    if classes is None or facts.is_negative:
        return []
    real = classes.count - len(classes.hidden)
    text = (
        f"`{classes.path}` lists {some(map(quoted, classes.hidden))} as a class, which makes {classes.count} where "
        f"there are {real} and moves the real ones up. Delete it or leave it out, in every split, and build the "
        "dataset again."
    )
    if real > facts.bound:
        text += f" That still leaves {real} classes, and {the_size(facts)}."
    return [Proposal("hidden_class", text, _without_hidden(facts, classes), "shown")]


def _without_hidden(facts: Facts, classes: Classes) -> list[Edit]:
    if peek.inherits(classes.holder, "torchvision", "DatasetFolder"):
        made = {each.text: (each, call) for each, call in facts.bindings.calls_to(".*Folder")[::-1]}
        edits = []
        for statement, call in made.values() if set(classes.hidden) <= set(_DISPOSABLE) else ():
            if root := argument(call, 0, "root"):
                folders = (f"os.path.join({statement.code(root)}, {name!r})" for name in classes.hidden)
                lines = (f"shutil.rmtree({each}, ignore_errors=True)" for each in folders)
                edits.append(before(statement, "\n".join(lines)))
        return edits
    lists = (each for each in facts.classes if each.hidden and type(facts.variables.get(each.path)) is list)
    if (listing := next(lists, None)) and (definition := facts.bindings.definition(listing.path)):
        kept = f"[name for name in {listing.path} if name not in {listing.hidden}]"
        return [after(definition, f"{listing.path} = {kept}")]
    return []


def encoded_apart(facts: Facts) -> list[Proposal]:
    """Recognises new data with a category that training lacked, or a split that is numbered in its own way."""
    if facts.is_negative or facts.role not in ("category", "label", "node", "index"):
        return []
    fitting = [each for each in facts.splits if min(each.counts) == 0 and max(each.counts) == facts.bound - 1]
    is_training = "train" in (facts.column.holder if facts.column else "").lower()
    encoder = facts.suspect("encode")
    others = _other_encoders(facts, encoder) if encoder else []
    if encoder and facts.column and not fitting:
        others = [each for each in others if without_split(each.text) == without_split(encoder.statement.text)]
    if encoder and others:
        text = (
            f"This data is numbered by itself ({encoder.where}), apart from the other data ({others[0].where}), "
            f"and it has more categories: the {noun(facts)} reach {facts.largest}, while {the_size(facts)}. So it "
            "holds one that is unseen in training. That also moves the numbers of those sorted after it, so the "
            f"rows with {facts.largest} need not be the new ones. Fit one encoding on the training data and use "
            "it for both, with one more number for unknown categories. A larger size alone would leave the "
            "numbers mismatched."
        )
        return [Proposal("unseen_category", text, [], "shown" if fitting else "likely")]
    if not fitting or not facts.column or is_training or runs_from_one(facts):
        return []
    unseen = [value for value in facts.column.counts if not facts.is_valid(value)]
    text = (
        f"`{facts.column.path}` holds {some(unseen)} in {how_many(facts)}, unseen in `{fitting[0].path}`, which ends "
        f"at {facts.bound - 1}; {the_size(facts)}. The model has learnt nothing for them. Check that both splits use "
        "the same numbering. If they do, "
    )
    if facts.is_class:
        text += (
            "correct those labels, or split so that training has every class and count the classes over all the data."
        )
    else:
        text += (
            "keep one more row for unknown ids and send these to it, or size the table from all the data before you "
            "split it."
        )
    return [Proposal("unseen_category", text, [], "shown")]


def _other_encoders(facts: Facts, encoder: SuspectOperation) -> list[Statement]:
    """Lists the other statements that number categories in the same way."""
    wanted = f"{called(encoder.node)}(" if called(encoder.node) else ".codes"
    return [each for each in facts.bindings.statements if wanted in each.text and each.text != encoder.statement.text]


def other_classes(facts: Facts) -> list[Proposal]:
    """Recognises splits that each number the classes which they happen to hold."""
    for larger, smaller in itertools.product(facts.classes, repeat=2):
        if smaller.count == facts.bound < larger.count and without_split(smaller.path) == without_split(larger.path):
            extra = sorted(set(larger.numbers.values()) - set(smaller.numbers.values()))
            text = (
                f"`{larger.path}` has {some(map(quoted, extra))}, which `{smaller.path}` lacks, and {the_size(facts)}. "
                "Each split numbers its own classes, so those sorted later get other numbers too. Give all the splits "
                "the same classes and one numbering. A wider model alone would leave the numbers mismatched."
            )
            return [Proposal("unseen_category", text, [], "shown")]
    return []
