"""Shows a report as HTML that needs no script or style sheet, and stays readable with every style removed."""

import re

from .. import Report, Site
from . import blocks
from .markdown import to_markdown
from .outline import is_warning, outline
from .pictures import figure
from .safe import clip, escape, one_line
from .style import AMBER, BAD_LOOK, BLUE, GREY, MONO, NO_MATH, QUIET, RED, SMALL, WRAPPING, element, table_of, tint
from .words import headline

_CODE = f"{MONO};font-size:0.92em;color:inherit;white-space:pre-wrap;word-break:normal;overflow-wrap:anywhere"
_PRE = f"{_CODE};margin:2px 0 0 0;padding:6px 10px;border-radius:4px;line-height:1.5;{tint(GREY, 0.1)}"
_RULE = f"1px solid rgba({GREY},0.3)"
_PNG = re.compile(r"iVBORw0KGgo[A-Za-z0-9+/]{0,8000}={0,2}")  # a small one in base64. A stored report may hold any text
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
    return sections_html(headline(report), [*outline(report), markdown], _accent(report))


def _accent(report: Report) -> str:
    """Returns red for a failure, blue for a dry run that cleared the data, and amber for all that is between."""
    if report.finding and not is_warning(report):
        return RED
    return BLUE if report.dry_run and report.scan and report.scan.conclusive and not report.scan.offenders else AMBER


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
        f"border:{_RULE};border-left:4px solid rgb({accent});border-radius:6px;padding:12px 16px;margin:6px 0;"
        "max-width:880px;font-size:13px;line-height:1.5;text-align:left;white-space:normal;overflow-wrap:break-word"
    )
    return element("div", style, content, f'class="cudadoc-report {NO_MATH}"')


def _section(section: blocks.Section, stands_out: bool) -> str:
    content = "".join(map(_block, section.blocks))
    if section.title:
        content = element("div", "margin-bottom:2px", f"<strong>{escape(section.title)}</strong>") + content
    style = f"margin-top:{_SPACE_ABOVE.get(section.name, 14)}px"
    if stands_out:
        style += f";padding:8px 12px;border-radius:6px;{tint(BLUE, 0.12)}"
    elif section.name == "status":
        style += f";padding-top:6px;border-top:{_RULE}"
    return element("div", style, content, f'class="cudadoc-{section.name}"')


def _folded(section: blocks.Section) -> str:
    summary = element("summary", f"{SMALL};{QUIET};cursor:pointer;display:list-item;padding:1px 0", section.title)
    edge = f";padding-left:8px;border-left:3px solid rgb({AMBER})" if section.name == "trail" else ""
    body = element("div", f"margin:2px 0 8px 14px{edge}", "".join(map(_block, section.blocks)))
    return f'<details class="cudadoc-{section.name}">{summary}{body}</details>'


def _block(block: blocks.Block) -> str:
    match block:
        case blocks.Paragraph():
            style = f"margin:4px 0;{QUIET}" if block.quiet else "margin:4px 0"
            return element("div", style, _phrase(block.phrase), block.name and f'class="cudadoc-{block.name}"')
        case blocks.CodeLine():
            return _line(block)
        case blocks.Snippet():
            return element("pre", f"{_PRE};margin-bottom:6px", escape(block.text))
        case blocks.Table():
            return _table(block)
        case blocks.Card():
            return _card(block)
        case blocks.Figure():
            return element("div", "margin-bottom:8px", figure(block.finding, block.picture))


def _phrase(phrase: blocks.Phrase) -> str:
    return "".join(map(_piece, blocks.pieces(phrase)))


def _piece(text: str) -> str:
    if isinstance(text, blocks.Name):
        return element("code", f"{_CODE};padding:1px 3px;border-radius:3px;{tint(GREY, 0.14)}", escape(text))
    if isinstance(text, blocks.SiteLink):
        return _location(text.site, text, style="")
    return f"<strong>{escape(text)}</strong>" if isinstance(text, blocks.Marked) else escape(text)


def _line(line: blocks.CodeLine) -> str:
    before, call, after = map(escape, line.split())
    if line.fails:
        before, call = (before, call) if call else ("", before)
        call = element("b", f"border-radius:2px;{BAD_LOOK}", call, 'class="cudadoc-call"')  # <mark> would be black
    label = element("div", SMALL, _location(line.site) + (f" &middot; {_phrase(line.note)}" if line.note else ""))
    code = element("pre", _PRE, before + call + after) if line.site.code else ""
    return element("div", "margin:5px 0", label + code)


def _location(site: Site, words: str = "", style: str = QUIET) -> str:
    # The JupyterLab extension makes these clickable. Only classes survive in untrusted notebooks, so they say where.
    in_cell = site.file is None and (site.cell is not None or site.cell_id is not None)
    named = f" cudadoc-in-{site.cell_id}" if re.fullmatch(r"[\w-]{1,64}", site.cell_id or "") else ""
    target = f'class="cudadoc-location cudadoc-at-{int(site.cell or 0)}-{int(site.line)}{named}"' if in_cell else ""
    return element("span", style, escape(one_line(words or site.where, 300)), target)


def _table(table: blocks.Table) -> str:
    style = "padding:2px 16px 2px 0;text-align:left;vertical-align:top;border:none;max-width:none"
    rows = [] if table.obvious else [[element("th", f"{style};{QUIET}", escape(title)) for title in table.header]]
    for first, *others in (map(_phrase, row) for row in table.rows):
        rows.append([element("td", f"{style};white-space:nowrap", first), *(element("td", style, it) for it in others)])
    return element("div", "margin:8px 0 4px 0;overflow-x:auto", table_of(rows))


def _card(card: blocks.Card) -> str:
    facts, thumbnail = f"<div>{_phrase(card.title)}</div>", ""
    for name, value in card.fields:
        label = element("span", QUIET, f"{escape(name)}: ")
        facts += element("div", SMALL, label + element("span", _CODE, escape(value)))
    if _PNG.fullmatch(card.thumbnail or ""):
        style = "height:96px;max-width:192px;margin:2px 10px 0 0"
        thumbnail = f'<img src="data:image/png;base64,{card.thumbnail}" alt="" height="96" style="{style}">'
    facts = element("div", "flex:1 1 auto;min-width:0;overflow-wrap:anywhere", facts)
    style = f"{WRAPPING};margin:4px 8px 4px 0;padding:6px 10px;border:{_RULE};border-radius:6px;min-width:0"
    box = element("div", style, thumbnail + facts, 'class="cudadoc-sample"')
    return element("div", "display:inline-block;vertical-align:top;max-width:100%", box)
