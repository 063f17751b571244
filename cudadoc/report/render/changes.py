"""What a replay or a scan added to a report, for places that cannot redraw it."""

from __future__ import annotations

from dataclasses import replace

from .. import Report
from .blocks import Section
from .html import sections_html
from .outline import outline
from .text import sections_text
from .words import headline


def changes_text(before: Report, after: Report) -> str:
    """Empty if nothing is new."""
    title, sections = _changes(before, after)
    return sections_text(title, [section for section in sections if not section.folded])


def changes_html(before: Report, after: Report) -> str:
    """Empty if nothing is new."""
    title, sections = _changes(before, after)
    return sections_html(title, sections) if title or sections else ""


def _changes(before: Report, after: Report) -> tuple[str, list[Section]]:
    known = {section.name: section for section in outline(before)}
    sections = []
    for section in outline(after):
        old = known.get(section.name, Section(section.name))
        if section.name in ("failure", "status"):  # their blocks stand alone, unlike the lines of a trail
            section = replace(section, blocks=[block for block in section.blocks if block not in old.blocks])
        if section.blocks and section != old:
            sections.append(section)
    return "" if headline(before) == headline(after) else headline(after), sections
