"""What a rule answers with: one reading of the facts, and the ways to mend it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...program.source.document import Statement
from ...program.source.edits import Edit
from ...report.advice import Certainty
from ..fix import Promise


class Remedy(NamedTuple):
    """Edits that together mend the whole fault."""

    edits: list[Edit]
    promise: Promise
    note: str = ""  # a sentence on what they cover


def remedy(edits: list[Edit], note: str = "", **promise: Any) -> list[Remedy]:
    """Returns the one remedy that these edits are, or none if there are no edits. The keywords are a `Promise`'s."""
    return [Remedy(edits, Promise(**promise), note)] if edits else []


@dataclass
class Hypothesis:
    cause: str
    text: str  # whole sentences, which must stand without a line to paste
    remedies: list[Remedy] = field(default_factory=list)  # best first; the first that passes its trial is offered
    certainty: Certainty = "likely"
    sign: str = ""  # a clause: what would show that this reading is the right one of several
    check: list[Edit] = field(default_factory=list)  # a line that mends nothing, but shows more
    by_hand: Statement | None = None  # where the user must act, if there is no line to paste
    needs_count: bool = False  # a count of all the samples could change it, or complete its fix


Readings = Iterator[Hypothesis]
