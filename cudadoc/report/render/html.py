"""Shows a report as HTML that needs no script or style sheet, and stays readable with every style removed."""

import re

from .. import Report, Site
from . import blocks
from .markdown import to_markdown
from .outline import is_warning, outline
from .pictures import figure
from .safe import clip, escape, one_line
from .style import AMBER, BLUE, GREY, MONO, NO_MATH, QUIET, RED, ROW, RULE, SMALL, TABLE, element, tint
from .words import headline

_CODE = f"{MONO};font-size:0.92em;color:inherit;white-space:pre-wrap;word-break:normal;overflow-wrap:anywhere"
_PRE = f"{_CODE};margin:2px 0 0 0;padding:6px 10px;border-radius:4px;line-height:1.5;{tint(GREY, 0.1)}"
_PNG = re.compile(r"iVBORw0KGgo[A-Za-z0-9+/]*={0,2}")  # in base64. A stored report may hold any text in its place
_THUMBNAIL_BYTES = 48_000  # of base64, for all the cards of a block
_SPACE_ABOVE = {"failure": 0, "rerun": 8, "picture": 0}  # in pixels, for the sections that differ
_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
</head>
<body style="font-family:system-ui,sans-serif;max-width:920px;margin:24px auto;padding:0 12px">
{body}
</body>
</html>
"""


def to_html(report: Report) -> str:
    snippet = blocks.Snippet(clip(to_markdown(report), 16_000))
    markdown = blocks.Section("markdown", "As Markdown, for a bug report", [snippet], folded=True)
    is_failure = report.finding is not None and not is_warning(report)
    return sections_html(headline(report), [*outline(report), markdown], RED if is_failure else AMBER)


def to_page(report: Report) -> str:
    """Returns the report as a whole page, for a file."""
    return _PAGE.format(title=escape(headline(report)), body=to_html(report))


def sections_html(title: str, sections: list[blocks.Section], accent: str = BLUE) -> str:
    if not (title or sections):
        return ""
    content = ""
    if title:
        style = "font-size:16px;line-height:1.35;margin-bottom:8px"
        fact, joint, aside = map(escape, title.partition(" (valid: "))
        aside = element("span", f"font-size:14px;{QUIET}", joint + aside) if joint else ""
        content = element("div", style, f"<strong>{fact}</strong>{aside}", 'class="cudadoc-headline"')
    way_on = next((section for section in sections if section.name in ("resume", "advice")), None)
    content += "".join(_section(section, section is way_on) for section in sections if not section.folded)
    if folded := "".join(_folded(section) for section in sections if section.folded):
        content += element("div", "margin-top:8px", folded)
    style = (
        f"border:{RULE};border-left:4px solid rgb({accent});border-radius:6px;padding:12px 16px;margin:6px 0;"
        "max-width:880px;font-size:13px;line-height:1.5;text-align:left;white-space:normal;overflow-wrap:break-word"
    )
    return element("div", style, content, f'class="cudadoc-report {NO_MATH}"')


def _section(section: blocks.Section, stands_out: bool) -> str:
    content = "".join(map(_block, section.blocks))
    if section.title:
        content = element("div", "margin-bottom:2px", f"<strong>{section.title}</strong>") + content
    style = f"margin-top:{_SPACE_ABOVE.get(section.name, 14)}px"
    if stands_out:
        style += f";padding:8px 12px;border-radius:6px;{tint(BLUE, 0.12)}"
    elif section.name == "status":
        style += f";padding-top:6px;border-top:{RULE}"
    return element("div", style, content, f'class="cudadoc-{section.name}"')


def _folded(section: blocks.Section) -> str:
    summary = element("summary", f"{SMALL};{QUIET};cursor:pointer;display:list-item;padding:1px 0", section.title)
    content = "".join(_block(block, in_trail=section.name == "trail") for block in section.blocks)
    body = element("div", "margin:2px 0 8px 14px", content)
    return f'<details class="cudadoc-{section.name}">{summary}{body}</details>'


def _block(block: blocks.Block, in_trail: bool = False) -> str:
    match block:
        case blocks.Paragraph():
            return element("div", f"margin:4px 0;{QUIET}" if block.quiet else "margin:4px 0", _phrase(block.phrase))
        case blocks.CodeLine():
            return _step(block) if in_trail else _line(block)
        case blocks.Snippet():
            return element("pre", f"{_PRE};margin-bottom:6px", escape(block.text))
        case blocks.Arguments():
            return _arguments(block)
        case blocks.Table():
            return _table(block)
        case blocks.Cards():
            return _cards(block.cards)
        case blocks.Figure():
            return element("div", "margin-bottom:8px", figure(block.finding, block.picture))


def _phrase(phrase: blocks.Phrase, marked: str = "") -> str:
    html = ""
    for piece in blocks.pieces(phrase):
        if isinstance(piece, blocks.Name):
            html += element("code", f"{_CODE};padding:1px 3px;border-radius:3px;{tint(GREY, 0.14)}", escape(piece))
        elif isinstance(piece, blocks.SiteLink):
            html += _location(piece.site, piece, style="")
        elif isinstance(piece, blocks.Marked):
            html += element("strong", marked, escape(piece)) if marked else f"<strong>{escape(piece)}</strong>"
        else:
            html += escape(piece)
    return html


def _line(line: blocks.CodeLine) -> str:
    before, call, after = map(escape, line.split())
    if line.fails:
        if not call:
            before, call = "", before
        look = f"color:inherit;font-weight:bold;border-radius:2px;{tint(RED, 0.18)};border-bottom:2px solid rgb({RED})"
        call = element("mark", look, call)
    code = element("pre", _PRE, before + call + after) if line.site.code else ""
    return element("div", "margin:5px 0", _label(line) + code)


def _step(line: blocks.CodeLine) -> str:
    """Draws a row of the trail, in the colour that marks its line in the editor."""
    code = element("div", f"{_CODE};flex:1 1 400px;min-width:0;margin-right:12px", escape("".join(line.split())))
    style = (
        "display:flex;flex-wrap:wrap;align-items:baseline;margin:2px 0;padding:4px 8px;"
        f"border-left:3px solid rgb({AMBER});{tint(AMBER, 0.09)}"
    )
    return element("div", style, code + _label(line))


def _label(line: blocks.CodeLine) -> str:
    return element("div", SMALL, _location(line.site) + (f" &middot; {_phrase(line.note)}" if line.note else ""))


def _location(site: Site, words: str = "", style: str = QUIET) -> str:
    # The JupyterLab extension makes these clickable. Only classes survive in untrusted notebooks, so they say where.
    in_cell = site.file is None and (site.cell is not None or site.cell_id is not None)
    target = f'class="cudadoc-location cudadoc-at-{int(site.cell or 0)}-{int(site.line)}"' if in_cell else ""
    return element("span", style, escape(one_line(words or site.where, 300)), target)


def _table(table: blocks.Table) -> str:
    style = "padding:2px 16px 2px 0;text-align:left;vertical-align:top;border:none;max-width:none"
    rows = [] if table.obvious else ["".join(element("th", f"{style};{QUIET}", title) for title in table.header)]
    for first, *others in table.rows:
        cells = element("td", f"{style};white-space:nowrap", _phrase(first))
        rows.append(cells + "".join(element("td", style, _phrase(cell)) for cell in others))
    content = element("table", TABLE, "".join(element("tr", ROW, row) for row in rows))
    return element("div", "margin:8px 0 4px 0;overflow-x:auto", content)


def _cards(cards: list[blocks.Card]) -> str:
    room, content = _THUMBNAIL_BYTES, ""
    for card in cards:
        png = card.thumbnail or ""
        is_shown = len(png) <= room and _PNG.fullmatch(png)
        room -= len(png) if is_shown else 0
        content += _card(card, _thumbnail(png) if is_shown else "")
    return element("div", "display:flex;flex-wrap:wrap;align-items:flex-start;margin:2px 0", content)


def _card(card: blocks.Card, thumbnail: str) -> str:
    facts = f"<div>{_phrase(card.title)}</div>"
    for name, value in card.fields:
        label = element("span", QUIET, f"{escape(name)}: ")
        facts += element("div", SMALL, label + element("span", _CODE, escape(value)))
    facts = element("div", "flex:1 1 auto;min-width:0;overflow-wrap:anywhere", facts)
    style = f"display:flex;flex-wrap:wrap;margin:4px 8px 4px 0;padding:6px 10px;border:{RULE};border-radius:6px"
    return element("div", f"{style};min-width:0", thumbnail + facts, 'class="cudadoc-sample"')


def _thumbnail(png: str) -> str:
    style = "height:96px;max-width:192px;margin:0;display:block"
    image = f'<img src="data:image/png;base64,{png}" alt="" height="96" style="{style}">'
    return element("div", "margin:2px 10px 0 0", image)


def _arguments(table: blocks.Arguments) -> str:
    """Draws columns like a table's, but in a narrow window each note moves beneath its argument."""
    limit = f"border-radius:2px;{tint(BLUE, 0.25)};border-bottom:2px solid rgb({BLUE})"
    texts = [[one_line("".join(cell), 200) for cell in row[:-1]] for row in table.rows]
    widths = [max(map(len, column)) + 2 for column in zip(*texts, strict=True)]
    lines = ""
    for (name, dtype, _), (*_, shape, note) in zip(texts, table.rows, strict=True):
        facts = escape(name.ljust(widths[0])) + element("span", QUIET, escape(dtype.ljust(widths[1])))
        facts += _phrase(shape, limit) + " " * (widths[2] - len("".join(shape)))
        cells = element("span", _CODE, facts) + element("span", "flex:1 1 240px;min-width:0", _phrase(note))
        lines += element("div", "display:flex;flex-wrap:wrap;align-items:baseline;margin:3px 0", cells)
    return element("div", "margin:8px 0 4px 0", lines)
