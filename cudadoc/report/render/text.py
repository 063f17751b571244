"""Shows a report as plain text. Lines are not wrapped, so that they can be searched and pasted."""

import unicodedata

from .. import Report
from .blocks import Block, Card, CodeLine, Figure, Paragraph, Phrase, Section, Snippet, Table
from .neighbours import Element, around, place
from .outline import outline
from .safe import one_line
from .words import headline, position

_NEIGHBOURS = 4  # on each side


def to_text(report: Report) -> str:
    return sections_text(headline(report), outline(report))


def sections_text(title: str, sections: list[Section]) -> str:
    paragraphs = [title] if title else []
    for section in (section for section in sections if section.in_text):
        lines, indent = ([f"{section.title}:"], "  ") if section.title else ([], "")
        for block in section.blocks:
            body = [f"{indent}{line}" for line in block_lines(block)]
            lines += ["", *body] if section.name == "failure" and lines and body else body
        paragraphs.append("\n".join(f"  {line}".rstrip() for line in lines))
    return "\n\n".join(filter(None, paragraphs))


def block_lines(block: Block) -> list[str]:
    match block:
        case Paragraph():
            return [_phrase(block.phrase)]
        case CodeLine():
            label = one_line(block.site.where, 300) + (f": {_phrase(block.note)}" if block.note else "")
            before, call, after = block.split()
            is_marked = block.fails and call and (before or after)
            carets = [" " * (2 + _width(before)) + "^" * _width(call)] if is_marked else []
            return [label, f"  {before}{call}{after}", *carets] if block.site.code else [label]
        case Snippet():
            return [f"    {line}" for line in block.text.split("\n")]
        case Table():
            rows = [[_phrase(cell) for cell in row] for row in block.rows]
            rows = rows if block.obvious else [[one_line(title) for title in block.header], *rows]
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        case Card():
            return [_phrase(block.title), *(f"  {name}: {value}" for name, value in block.fields)]
        case Figure():
            at = next(iter(block.finding.bad_positions), [])
            row, column = place(block.picture, at)
            elements = (it for line in around(block.picture, at) for it in line if it.row == row)
            shown = "  ".join(_element(it) for it in elements if abs(it.column - column) <= _NEIGHBOURS)
            return [f"Around {position(at)}:  {shown}"] if shown else []


def _phrase(phrase: Phrase) -> str:
    return "".join(one_line(part, 1200) for part in phrase)


def _width(text: str) -> int:
    spacing = (letter for letter in text if not unicodedata.combining(letter))
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in spacing)


def _element(element: Element) -> str:
    text = element.text if element.token is None else f"{element.text} {one_line(repr(element.token), 40)}"
    return f">{text}<" if element.bad else text
