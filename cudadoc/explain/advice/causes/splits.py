"""Classes and categories that were numbered by what a folder or a split happens to hold."""

from __future__ import annotations

from ....program.objects import peek
from ..facts import Facts
from ..facts.declared import Classes
from ..facts.nodes import argument, called, where, without_split
from ..fixes.edits import Edit, after, before
from ..phrases import how_many, noun, quoted, some, the_size
from ..proposal import Proposal
from .encodings import runs_from_one

_DISPOSABLE = (".ipynb_checkpoints", "__MACOSX", "__pycache__")


def hidden_class(facts: Facts) -> list[Proposal]:
    classes = next((each for each in facts.classes if each.hidden and each.count > facts.bound), None)
    if classes is None or facts.numbers[0] < 0:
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
        made = {each.text: (each, call) for each, call in facts.bindings.calls[::-1] if called(call).endswith("Folder")}
        edits = []
        for statement, call in made.values() if set(classes.hidden) <= set(_DISPOSABLE) else ():
            if root := argument(call, 0, "root"):
                folders = (f"os.path.join({statement.code(root)}, {name!r})" for name in classes.hidden)
                edits.append(
                    before(statement, "\n".join(f"shutil.rmtree({each}, ignore_errors=True)" for each in folders))
                )
        return edits
    lists = (each for each in facts.classes if each.hidden and type(facts.scope.variables.get(each.path)) is list)
    if (listing := next(lists, None)) and (definition := facts.bindings.definition(listing.path)):
        return [
            after(definition, f"{listing.path} = [name for name in {listing.path} if name not in {listing.hidden}]")
        ]
    return []


def encoded_apart(facts: Facts) -> list[Proposal]:
    """New data with a category that training lacked, or a split that is numbered in its own way."""
    if facts.numbers[0] < 0 or facts.role not in ("category", "label", "node", "index"):
        return []
    fitting = [each for each in facts.splits if min(each.counts) == 0 and max(each.counts) == facts.bound - 1]
    is_training = "train" in (facts.column.holder if facts.column else "").lower()
    encoder = facts.maker("encode")
    others = facts.other_encoders(encoder) if encoder else []
    if encoder and facts.column and not fitting:
        others = [each for each in others if without_split(each.text) == without_split(encoder.statement.text)]
    if encoder and others:
        text = (
            f"This data is numbered by itself ({encoder.where}), apart from the other data ({where(others[0])}), "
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


def other_classes(facts: Facts) -> list[Proposal]:
    """Each split numbers the classes that it happens to hold."""
    for larger in facts.classes:
        for smaller in facts.classes:
            extra = sorted(set(larger.numbers.values()) - set(smaller.numbers.values()))
            if smaller.count == facts.bound < larger.count and without_split(smaller.path) == without_split(
                larger.path
            ):
                text = (
                    f"`{larger.path}` has {some(map(quoted, extra))}, which `{smaller.path}` lacks, and "
                    f"{the_size(facts)}. Each split numbers its own classes, so those sorted later get other numbers "
                    "too. Give all the splits the same classes and one numbering. A wider model alone would leave the "
                    "numbers mismatched."
                )
                return [Proposal("unseen_category", text, [], "shown")]
    return []
