"""Whatever a report holds, it renders, and the user's text stays text."""

import importlib.util
import json
import re
import subprocess
import sys
import unicodedata

import pytest
from hypothesis import HealthCheck, Phase, given, settings

from cudadoc.report import Offender, Report, Scan
from cudadoc.report.render import headline, reminder, to_html, to_markdown, to_page, to_text
from cudadoc.report.render.blocks import Section, say
from cudadoc.report.render.html import sections_html
from cudadoc.report.render.pictures import explored
from tests.report.render import samples
from tests.report.render.hostile import REPORTS, TEXT, Page

TAGS = {"div", "span", "strong", "b", "code", "pre", "table", "tr", "td", "th", "img", "details", "summary"}
ATTRIBUTES = {"style", "class", "title", "src", "alt", "width"}


def assert_inert(html):
    page = Page(html)
    assert page.tags <= TAGS and not page.unclosed
    assert {name for _, attributes in page.elements for name in attributes} <= ATTRIBUTES
    assert all(source.startswith("data:image/png;base64,") for source in page.attribute("src"))
    assert not any("url(" in style for style in page.attribute("style"))
    html.encode()


def assert_html_holds_only_our_own_markup(report):
    assert_inert(to_html(report))
    for at in report.finding.bad_positions[:2] if report.finding else []:
        assert_inert(explored(report.finding, at))


def assert_text_holds_nothing_that_a_terminal_obeys(report):
    text = to_text(report) + reminder(report)
    assert not [
        letter for letter in text if unicodedata.category(letter) in ("Cc", "Cf", "Cs") and letter not in "\n\t"
    ]
    assert "\n" not in headline(report)
    assert reminder(report).count("\n") == 1


def assert_markdown_makes_no_link_image_or_html(report):
    markdown_it = pytest.importorskip("markdown_it")
    tokens = markdown_it.MarkdownIt().enable(["table", "strikethrough"]).parse(to_markdown(report))
    assert {child.type for token in tokens for child in token.children or []} <= {
        *("text", "code_inline", "strong_open", "strong_close")
    }
    assert not {token.tag for token in tokens} & {"ul", "ol", "blockquote", "hr", "h1", "h2"}
    for token in tokens:
        if token.type == "html_block":
            assert re.fullmatch(r"<details><summary>[\w ']+</summary>\n|</details>\n", token.content)


def assert_it_survives_strict_json(report):
    again = Report.from_dict(json.loads(report.to_json(), parse_constant=pytest.fail))
    assert again == report
    assert to_html(again) == to_html(report)


@settings(suppress_health_check=list(HealthCheck), phases=[Phase.generate])  # shrinking a report takes minutes
@given(REPORTS)
def test_any_report_is_safe_in_every_form(report):
    """One test, since drawing a report takes longer than checking it."""
    assert_html_holds_only_our_own_markup(report)
    assert_text_holds_nothing_that_a_terminal_obeys(report)
    assert_it_survives_strict_json(report)
    if importlib.util.find_spec("markdown_it"):
        assert_markdown_makes_no_link_image_or_html(report)


@given(TEXT.filter(lambda text: text.isprintable() and text.strip()))
def test_code_tokens_and_file_names_read_as_typed(text):
    report = samples.tokens()
    report.finding.site = samples.site(f"code{text}", file=f"file{text}")
    report.finding.picture.tokens["10"] = text[:20]
    shown = Page(to_html(report)).text.partition("As Markdown")[0]
    assert f"code{text}" in shown and f"file{text}, line 4" in shown and f"{text[:20]}10" in shown


def test_a_page_may_load_nothing():
    report = samples.unexplained()
    report.error.message = "</title><script>alert(1)</script>"
    page = Page(to_page(report))
    assert "script" not in page.tags
    assert any(content.startswith("default-src 'none'") for content in page.attribute("content"))


def test_rendering_needs_neither_torch_nor_ipython():
    heavy = "{'torch', 'IPython', 'ipywidgets'}"
    code = f"import sys, cudadoc.report.render; sys.exit(bool({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_stored_unit_stays_out_of_a_tables_header():
    report = samples.labels()
    report.scan = Scan("done", offender_count=1, offenders=[Offender(3, {"7": 1})], unit="<blink>")
    assert_inert(to_html(report))


def test_a_sections_title_stays_text():
    assert_inert(sections_html("", [Section("failure", "1. <blink> got label 3", [say("A dry run's.")])]))
