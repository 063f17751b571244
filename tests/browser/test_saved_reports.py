"""Notebooks that someone else saved. JupyterLab does not trust them, and neither does the extension."""

import re

import nbformat
import pytest
from nbconvert import HTMLExporter
from playwright.sync_api import expect

from cudadoc.report import MIME, Advice, Origin, Scan, Step
from cudadoc.report.render import headline, to_html
from tests.browser.lab import in_both_front_ends
from tests.report.render import samples
from tests.report.render.test_view import Screen

pytestmark = pytest.mark.browser
MARKUP = "<img src=x onerror=alert(1)><i>$a$</i>"
FAILS, ORIGIN = f"out = table(ids)  # {MARKUP}", "ids = encode(text)"


def cell(source, name, *outputs):
    return nbformat.v4.new_code_cell(source, id=name, outputs=list(outputs))


def output(data, title, html="<p>damaged</p>"):
    return nbformat.v4.new_output("display_data", {"text/html": html, MIME: data}, metadata={MIME: {"headline": title}})


def saved_report():
    report = samples.tokens()
    finding = report.finding
    finding.call = MARKUP
    finding.site = samples.site(FAILS, "table(ids)", line=2, cell=9, cell_id="fails")
    finding.picture.tokens["10"] = "<i>$new$</i>"
    sites = [samples.site(ORIGIN, line=3, cell=2, cell_id="origin"), samples.site("x = 1", cell=1, cell_id="deleted")]
    finding.origin = Origin(list(map(Step, sites)), samples=[3], sample_files=[f"{MARKUP}.txt"])
    place = samples.site("pass", line=2, cell=4, cell_id="far3")
    report.advice = [Advice("tokens", "Resize it. In place of In [4], lines 2 to 3:", "resize()", site=place)]
    report.rerun, report.scan = [5, 9], Scan("running")
    report.advice[0].trial = "passed"
    shown = output(report.to_dict(), headline(report), to_html(report))
    shown.metadata[MIME]["cell_ids"] = {"5": "far7"}
    return report, shown


def expect_text_only(shown):
    for text in (FAILS, f"{MARKUP}.txt", "<i>$new$</i>"):
        expect(shown).to_contain_text(text, use_inner_text=True)
    expect(shown.locator("i, img[src=x], mjx-container")).to_have_count(0)
    assert shown.locator("img").evaluate("image => image.naturalWidth") > 100


@in_both_front_ends
def test_an_untrusted_report_is_text_and_leads_to_its_lines(server, open_tab):
    report, shown = saved_report()
    damaged = [
        output({"time": "x", "finding": {"site": {"code": 5}, "origin": {"trail": [None, 7, {"site": []}]}}}, {}),
        output({"finding": {"site": {"code": "pass", "line": -1e99, "cell_id": "far0"}, "origin": "x"}}, None),
        output({"rerun": [None, "x", -1], "advice": [{"rerun": 5}]}, None),
    ]
    imitation = '<div class="cudadoc-controls"><button class="cudadoc-resume">Go on</button></div>'
    damaged.append(nbformat.v4.new_output("display_data", {"text/html": imitation}))
    controls = nbformat.v4.new_output("display_data", Screen(report).bundles[1])
    far_apart = [cell("pass\npass\n" * 4, f"far{number}") for number in range(40)]
    # A line has been added above the origin since the report was made.
    cells = [cell(f"\n\n\n{ORIGIN}", "origin"), *far_apart, cell("", "damaged", *damaged)]
    server.write("theirs.ipynb", [*cells, cell(f"if True:\n    {FAILS}", "fails", shown, controls)])
    tab = open_tab("theirs.ipynb")
    tab.select(42)

    expect_text_only(tab.report)
    expect(tab.report).to_contain_text("The scan had not ended when this was saved.")
    expect(tab.marked("fails")).to_have_count(0)  # marks and fixes are for the reports of the running kernel
    expect(tab.report.get_by_role("button")).to_have_count(0)
    expect(tab.status).to_be_hidden()

    link = tab.report.locator(".cudadoc-location").first
    link.hover()
    expect(link).to_have_css("text-decoration-line", "none")  # it would hide the underscores of __getitem__
    expect(link).to_have_css("cursor", "pointer")
    tab.report.locator(".cudadoc-trail summary").click()
    tab.follow("In [1], line 4")
    expect(tab.page.get_by_text("That cell is no longer in this notebook")).to_be_visible()
    tab.follow("In [2], line 3")
    tab.expect_cursor(0, 4)
    expect(tab.page.locator(".cm-line", has_text=ORIGIN)).to_be_in_viewport()

    tab.select(42)
    tab.follow("In [4], lines 2 to 3")
    tab.expect_cursor(4, 2)

    tab.select(42)
    tab.follow("In [5]")  # a cell to run, which has no line
    tab.expect_selected(8)

    tab.select(41)
    tab.button("Go on").click()
    assert len(tab.sources()) == 43

    tab.command("cudadoc:go-to-failure")
    tab.expect_cursor(42, 2)
    it_reads_in_the_dark_and_says_where_its_buttons_are(tab)


def it_reads_in_the_dark_and_says_where_its_buttons_are(tab):
    expect(tab.page.get_by_text("%cudadoc brings them back")).to_be_visible()
    tab.command("apputils:change-theme", theme="JupyterLab Dark")
    try:
        expect(tab.report.locator(".cudadoc-call")).to_have_css("color", re.compile(r"rgba?\(255, 255, 255"))
    finally:
        tab.command("apputils:change-theme", theme="JupyterLab Light")


def test_nbconvert_keeps_the_report(browser):
    html, _ = HTMLExporter().from_notebook_node(nbformat.v4.new_notebook(cells=[cell(FAILS, "a", saved_report()[1])]))
    with browser.new_context() as context:
        context.route("**/*", lambda route: route.abort())  # the template asks for MathJax
        page = context.new_page()
        page.set_content(html)
        expect_text_only(page.locator(".cudadoc-report"))


def test_the_fix_is_on_the_first_screen_above_the_picture_and_the_trail_is_folded(browser):
    with browser.new_context(viewport={"width": 1000, "height": 600}) as context:
        page = context.new_page()
        page.set_content(to_html(samples.tried()))
        for part in (".cudadoc-headline", ".cudadoc-advice", ".cudadoc-rerun"):
            expect(page.locator(part)).to_be_in_viewport(ratio=1)
        fix, picture = (page.locator(part).bounding_box() for part in (".cudadoc-advice", ".cudadoc-picture img"))
        assert fix["y"] + fix["height"] < picture["y"]
        step = page.locator(".cudadoc-trail").get_by_text("masks = masks.cuda()")
        expect(step).to_be_hidden()
        page.locator(".cudadoc-trail summary").click()
        expect(step).to_be_visible()


@pytest.mark.parametrize("sample", samples.SAMPLES)
def test_a_report_fits_a_narrow_window(browser, sample):
    with browser.new_context(viewport={"width": 360, "height": 800}) as context:
        page = context.new_page()
        page.set_content(to_html(sample()))
        page.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
