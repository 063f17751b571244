"""The few kinds of content that every rendering of a report can show."""

import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from .. import Advice, Finding, Picture, Site
from .safe import one_line
from .words import SHOWN_NAMES


class Name(str):
    """Code, or anything else that the user wrote, within a sentence."""


class Marked(str):
    """The part of a shape or a sentence that matters most."""


class SiteLink(str):
    """Words within a sentence that name a line of the user's code."""

    site: Site

    def to(self, site: Site) -> "SiteLink":
        self.site = site
        return self


Phrase = tuple[str, ...]  # plain text, Names, Marked parts and SiteLinks, to be joined without spaces


@dataclass
class Paragraph:
    phrase: Phrase
    quiet: bool = False
    name: str = ""  # by which the JupyterLab extension finds it


@dataclass
class Verdict(Paragraph):
    """What became of a fix's trial. It knows the fix, so that buttons can copy or apply it."""

    lines: list[Advice] = field(default_factory=list)  # one for each place
    rerun: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.name = f"fix-{zlib.crc32(ascii((self.lines, self.rerun)).encode())}"


@dataclass
class CodeLine:
    site: Site
    note: Phrase = ()
    fails: bool = False

    def split(self) -> tuple[str, str, str]:
        """Returns the code before the call, the call, and the code after. The call is "" if its place is unknown."""
        code, columns = self.site.code, self.site.columns
        start, end = columns if columns and len(columns) == 2 else (0, 0)
        if not 0 <= start < end <= len(code):
            return one_line(code, 400), "", ""
        return one_line(code[:start], 160), one_line(code[start:end], 240), one_line(code[end:], 160)


@dataclass
class Snippet:
    text: str
    language: str = "text"


@dataclass
class Table:
    rows: list[list[Phrase]]
    header: list[str]
    obvious: bool = False  # the header is not shown


@dataclass
class Figure:
    picture: Picture
    finding: Finding = field(compare=False)  # a new origin does not make a new figure


@dataclass
class Card:
    """One sample of a dataset."""

    title: Phrase
    fields: list[tuple[str, str]]  # names and values, each on one line
    thumbnail: str | None  # a PNG in base64


Block = Paragraph | CodeLine | Snippet | Table | Figure | Card


@dataclass
class Section:
    name: str
    title: str
    blocks: list[Block]
    folded: bool = False
    in_text: bool = True  # text cannot fold, so it leaves out what is long or repeats the traceback


def say(*parts: str, quiet: bool = False) -> Paragraph:
    return Paragraph(parts, quiet)


def pieces(phrase: Phrase) -> Iterator[str]:
    """Yields a phrase's parts, each on one line. What plain text puts between backticks becomes a Name."""
    for part in phrase:
        if isinstance(part, SiteLink):
            yield part
        elif isinstance(part, (Name, Marked)):
            yield type(part)(one_line(part, 200))
        else:
            split = re.split(r"`([^`]+)`", one_line(part, 1200))
            yield from (Name(piece) if number % 2 else piece for number, piece in enumerate(split) if piece)


def name_list(names: Sequence[str], plain: bool = False, most: int = SHOWN_NAMES) -> Phrase:
    """Lists the first few names, as in "a, b and 3 more"."""
    shown = [name if plain else Name(name) for name in names[:most]]
    if len(names) > len(shown):
        shown.append(f"{len(names) - len(shown):,} more")
    parts = [part for name in shown for part in (", ", name)][1:]
    if len(parts) > 1:
        parts[-2] = " and "
    return tuple(parts)
