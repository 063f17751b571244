"""Shows a report as Markdown, for a bug report."""

import re

from .. import Report
from .blocks import Block, Marked, Name, Paragraph, Snippet, pieces
from .outline import outline
from .safe import printable
from .text import block_lines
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
            paragraphs += [f"#### {_escape(section.title)}", *blocks] if section.title else blocks
    if report.faults:
        fences = [_fence(printable(fault), "text") for fault in report.faults]
        paragraphs += ["<details><summary>cudadoc's own faults</summary>", *fences, "</details>"]
    return "\n\n".join(paragraphs) + "\n"


def _block(block: Block) -> str:
    """Returns a paragraph as prose, and any other block as it is in plain text, within a fence."""
    if isinstance(block, Paragraph):
        return _LIST_MARKER.sub(r"\1\\\2", "".join(map(_piece, filter(None, pieces(block.phrase)))).strip())
    if isinstance(block, Snippet):
        return _fence(block.text, block.language)
    return _fence("\n".join(lines), "text") if (lines := block_lines(block)) else ""


def _piece(text: str) -> str:
    if isinstance(text, Name):
        return f"{ticks} {text} {ticks}" if len(ticks := _ticks(text, 1)) > 1 else f"`{text}`"
    return f"**{_escape(text)}**" if isinstance(text, Marked) else _escape(text)


def _escape(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", text)


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _fence(text: str, language: str) -> str:
    return f"{_ticks(text, 3)}{language}\n{text}\n{_ticks(text, 3)}"
