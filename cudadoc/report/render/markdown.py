"""Shows a report as Markdown, for a bug report."""

import re

from .. import Report
from .blocks import Block, Card, Cards, CodeLine, Figure, Marked, Name, Paragraph, Phrase, Snippet, Table, pieces
from .outline import outline
from .safe import one_line, printable
from .text import code_lines, neighbours_lines
from .words import headline

# An underscore within a word means nothing in Markdown, nor do brackets unless a link or its definition follows.
_SPECIAL = re.compile(r"[\\`*<>&|~$@#]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])")
_LIST_MARKER = re.compile(r"^\s*(\d*)([-+=]|(?<=\d)[.)])")


def to_markdown(report: Report) -> str:
    paragraphs = [f"### {_escape(headline(report))}"]
    for section in outline(report):
        blocks = list(filter(None, map(_block, section.blocks)))
        if section.folded:
            paragraphs += [f"<details><summary>{section.title}</summary>", *blocks, "</details>"]
        else:
            paragraphs += [f"#### {section.title}", *blocks] if section.title else blocks
    if report.faults:
        fences = [_fence(printable(fault), "text") for fault in report.faults]
        paragraphs += ["<details><summary>cudadoc's own faults</summary>", *fences, "</details>"]
    return "\n\n".join(paragraphs) + "\n"


def _block(block: Block) -> str:
    match block:
        case Paragraph():
            return _LIST_MARKER.sub(r"\1\\\2", _phrase(block.phrase).strip())
        case CodeLine():
            label = _code(one_line(block.site.where, 300)) + (f": {_phrase(block.note)}" if block.note else "")
            return f"{label}\n\n" + _fence("\n".join(code_lines(block)), "python") if block.site.code else label
        case Snippet():
            return _fence(block.text, block.language)
        case Table():
            rows = [[_phrase(cell, in_table=True) for cell in row] for row in block.rows]
            return "\n".join(f"| {' | '.join(row)} |" for row in [block.header, ["---"] * len(block.header), *rows])
        case Cards():
            return "\n\n".join(map(_card, block.cards))
        case Figure():
            return "".join(_fence(line, "text") for line in neighbours_lines(block.finding))


def _card(card: Card) -> str:
    title = _block(Paragraph(card.title))
    fields = "\n".join(f"{name}: {value}" for name, value in card.fields)
    return f"{title}\n\n{_fence(fields, 'text')}" if fields else title


def _phrase(phrase: Phrase, in_table: bool = False) -> str:
    text = ""
    for piece in filter(None, pieces(phrase)):
        if isinstance(piece, Name):
            text += _code(piece.replace("|", r"\|") if in_table else piece)
        else:
            text += f"**{_escape(piece)}**" if isinstance(piece, Marked) else _escape(piece)
    return text


def _escape(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", text)


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    ticks = _ticks(text, 1)
    return f"`{text}`" if len(ticks) == 1 else f"{ticks} {text} {ticks}"


def _fence(text: str, language: str) -> str:
    return f"{_ticks(text, 3)}{language}\n{text}\n{_ticks(text, 3)}"
