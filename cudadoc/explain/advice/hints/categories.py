"""Categories that a library numbers by itself: torchvision's folders, and the codes of pandas and scikit-learn."""

import itertools

from ....program.source.edits import after
from ....program.source.nodes import called, outline, variable_of
from ..facts import Facts
from ..hypothesis import Hypothesis, Readings, Remedy, remedy
from ..phrases import at, how_many, noun, quoted, some, the_size


def by_class_names(facts: Facts) -> Readings:
    """Recognises a hidden folder among the classes, and splits that each number the classes which they hold."""
    for classes in [each for each in facts.classes if each.hidden and each.count > facts.bound][:1]:
        real = classes.count - len(classes.hidden)
        text = (
            f"`{classes.path}` lists {some(map(quoted, classes.hidden))} as a class, which makes {classes.count} where "
            f"there are {real} and moves the real ones up. Move it away or leave it out, in every split, and build the "
            "dataset again."
        )
        text += f" That still leaves {real} classes, and {the_size(facts)}." if real > facts.bound else ""
        made = facts.bindings.definition(variable_of(classes.path))
        yield Hypothesis("hidden_class", text, _without_hidden(facts), "shown", by_hand=made)
    for larger, smaller in itertools.product(facts.classes, repeat=2):
        names, fewer = set(larger.numbers.values()), set(smaller.numbers.values())
        if smaller.count == facts.bound and fewer < names and not larger.hidden:
            text = (
                f"`{larger.path}` has {some(map(quoted, sorted(names - fewer)))}, which `{smaller.path}` lacks, and "
                f"{the_size(facts)}. Each split numbers its own classes, so those sorted later get other numbers too. "
                "Give all the splits one numbering. A wider model alone would leave the numbers mismatched."
            )
            yield Hypothesis("unseen_category", text, [], "shown")
            return


def _without_hidden(facts: Facts) -> list[Remedy]:
    """Filters the user's own list of classes. A folder is for the user to move: no line to paste deletes one."""
    lists = (each for each in facts.classes if each.hidden and type(facts.variables.get(each.path)) is list)
    if not (listing := next(lists, None)) or not (definition := facts.bindings.definition(listing.path)):
        return []
    real = [number for number, name in listing.numbers.items() if name not in listing.hidden]
    kept = f"[name for name in {listing.path} if name not in {listing.hidden}]"
    return remedy([after(definition, f"{listing.path} = {kept}")], mapping={old: new for new, old in enumerate(real)})


def encoded_apart(facts: Facts) -> Readings:
    """Recognises new data that is numbered by itself, and has a category that training lacked."""
    if not (encoder := facts.suspect("encode")):
        return
    own, wanted = encoder.statement, f"{called(encoder.node)}(" if called(encoder.node) else ".codes"
    others = [each for each in facts.bindings.statements if wanted in each.text and each.text != own.text]
    is_filled = any(list(other.counts) == list(range(facts.bound)) for other in facts.other_splits)
    if facts.column and not is_filled:  # it may number another column
        others = [each for each in others if outline(each.node, True) == outline(own.node, True)]
    if others:
        text = (
            f"This data is numbered by itself{at(own)}, apart from the other data ({others[0].where}), and it has more "
            f"categories: the {noun(facts)} reach {facts.largest}, while {the_size(facts)}. So it holds one that is "
            "unseen in training, which also moves the numbers of those sorted after it. Fit one encoding on the "
            "training data and use it for both, with one more number for unknown categories. A larger size alone would "
            "leave the numbers mismatched."
        )
        yield Hypothesis("unseen_category", text, [], "shown" if is_filled else "likely", by_hand=own)


def missing_category(facts: Facts) -> Readings:
    if facts.numbers == [-1] and facts.suspects and (encoder := facts.suspects[0]).kind == "encode":
        text = (
            f"-1 is the code that {encoder.statement.where} gives a missing value, or one outside the known "
            f'categories; {how_many(facts)} have it. Fill or drop those first, or make "unknown" a category of its own.'
        )
        yield Hypothesis("missing_category", text, by_hand=encoder.statement)
