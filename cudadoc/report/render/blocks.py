"""The few kinds of content that every rendering of a report can show."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from .. import Finding, Picture, Site
from .safe import one_line

SHOWN_NAMES = 6
SHOWN_ITEMS = 12  # of notes, suggestions, advice and frames


class Name(str):
    """Code, or anything else that the user wrote, within a sentence."""


class Marked(str):
    """The part of a shape or a sentence that matters most."""


class Place(str):
    """Words within a sentence that name a line of the user's code."""

    site: Site


Phrase = tuple[str, ...]  # plain text, Names, Marked parts and Places, to be joined without spaces


@dataclass
class Say:
    phrase: Phrase
    quiet: bool = False


@dataclass
class Line:
    """A line of the user's code."""

    site: Site
    note: Phrase = ()
    fails: bool = False


@dataclass
class Snippet:
    text: str
    language: str = "text"


@dataclass
class Table:
    rows: list[list[Phrase]]
    header: list[str]
    obvious: bool = False  # the header is shown only where a table must have one


class Arguments(Table):
    """A row for each tensor: its name, type and shape, and a note."""


@dataclass
class Figure:
    picture: Picture
    finding: Finding = field(compare=False)  # a new origin does not make a new figure


@dataclass
class Card:
    """One sample of a dataset."""

    title: Phrase
    fields: list[tuple[str, str]] = field(default_factory=list)  # names and values, both the user's text
    images: list[tuple[str, str]] = field(default_factory=list)  # captions, and PNG or JPEG files in base64

    @property
    def shown_fields(self) -> list[tuple[str, str]]:
        return [(one_line(name, 60), one_line(value, 400)) for name, value in self.fields[:SHOWN_ITEMS]]


@dataclass
class Cards:
    cards: list[Card]

    @property
    def shown(self) -> list[Card]:
        return self.cards[:SHOWN_NAMES]


Block = Say | Line | Snippet | Table | Figure | Cards


@dataclass
class Section:
    name: str
    title: str = ""
    blocks: list[Block] = field(default_factory=list)
    folded: bool = False


def say(*parts: str, quiet: bool = False) -> Say:
    return Say(parts, quiet)


def with_names(part: str) -> list[str]:
    """A part of a phrase on one line, with what plain text puts between backticks as Names."""
    if isinstance(part, Place):
        return [part]
    if isinstance(part, (Name, Marked)):
        return [type(part)(one_line(part, 200))]
    pieces = re.split(r"`([^`]+)`", one_line(part, 1200))
    return [Name(piece) if number % 2 else piece for number, piece in enumerate(pieces) if piece]


def split_code(site: Site) -> tuple[str, str, str]:
    """What comes before the call, the call, and what follows. The call is empty when its place is unknown."""
    start, end = site.columns if site.columns and len(site.columns) == 2 else (0, 0)
    if not 0 <= start < end <= len(site.code):
        return one_line(site.code, 400), "", ""
    return one_line(site.code[:start], 160), one_line(site.code[start:end], 240), one_line(site.code[end:], 160)


def name_list(names: Sequence[str], plain: bool = False) -> Phrase:
    shown = [name if plain else Name(name) for name in names[:SHOWN_NAMES]]
    if len(names) > len(shown):
        shown.append(f"{len(names) - len(shown):,} more")
    parts = [part for name in shown for part in (", ", name)][1:]
    if len(parts) > 1:
        parts[-2] = " and "
    return tuple(parts)


def is_same_line(site: Site, other: Site) -> bool:
    return (site.cell, site.file, site.line) == (other.cell, other.file, other.line)
