"""The report's outputs and its controls, on ipywidgets 7 and 8."""

import json
import signal
import sys
import threading
import time
from dataclasses import replace
from datetime import datetime, timedelta
from types import SimpleNamespace

import ipywidgets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cudadoc.notebook.view import ReportView
from cudadoc.program.source import history
from cudadoc.program.source.cell import Cell
from cudadoc.report import MIME, Advice, Origin, Replay, Scan
from cudadoc.report.render import headline, to_markdown
from cudadoc.report.render.neighbours import around, bad_elements
from cudadoc.report.resume import Resume
from tests.report.render import samples
from tests.report.render.hostile import Page

pytestmark = pytest.mark.colab
WIDGET = "application/vnd.jupyter.widget-view+json"
RESUME = "Skip this batch and go on"


def live_widgets():
    return getattr(ipywidgets.widgets.widget, "_instances", None) or getattr(ipywidgets.Widget, "widgets", {})


class Screen:
    """What a front end would show of one view."""

    def __init__(self, report, **actions):
        self.outputs, self.clicks = {}, []
        self.request = {"header": {"msg_id": "the cell's"}, "metadata": {"cellId": "c7"}}
        self.shell = SimpleNamespace(kernel=object(), get_parent=lambda: self.request, display_pub=self)
        self.hooks = []
        self.register_hook, self.unregister_hook = self.hooks.append, self.hooks.remove
        self.shell.run_cell = lambda text, store_history: self.clicks.append(text)
        handlers = {f"on_{name}": lambda name=name: self.clicks.append(name) for name in ("replay", "scan", "stop")}
        self.view = ReportView(self.shell, report, **handlers | actions)
        self.view.show()

    def publish(self, data, metadata, transient, update):
        assert transient["display_id"] in self.outputs or not update
        self.outputs[transient["display_id"]] = {"data": data, "metadata": metadata}

    @property
    def bundles(self):
        return [output["data"] for output in self.outputs.values()]

    def visible(self, kind, widget=None):
        widget = widget or live_widgets()[self.bundles[1][WIDGET]["model_id"]]
        if widget.layout.display == "none":
            return []
        inner = [found for child in getattr(widget, "children", ()) for found in self.visible(kind, child)]
        return [widget, *inner] if isinstance(widget, kind) else inner

    @property
    def buttons(self):
        return {button.description: button for button in self.visible(ipywidgets.Button)}

    @property
    def html(self):
        return "".join(part.value for part in self.visible(ipywidgets.HTML) if "<textarea" not in part.value)

    @property
    def text(self):
        return Page(self.html).text


def test_the_report_and_its_controls_are_separate_outputs():
    report = samples.mask()
    screen = Screen(report)
    first, second = screen.outputs.values()
    assert set(first["data"]) == {"text/plain", "text/html", MIME} and first["data"][MIME] == report.to_dict()
    assert first["metadata"][MIME]["headline"] == headline(report)
    assert [(one["metadata"][MIME]["display"], one["metadata"][MIME]["cell_id"]) for one in (first, second)] == [
        (display_id, "c7") for display_id in screen.outputs
    ]
    assert set(second["data"]) == {WIDGET, "text/plain"}
    modules = {part._model_module for part in screen.visible(ipywidgets.Widget)}
    assert modules == {"@jupyter-widgets/controls", "@jupyter-widgets/output"}


def test_the_extension_is_told_the_id_of_each_cell_to_run(monkeypatch):
    monkeypatch.setattr(history, "runs", [Cell("pass", count, f"c{count}") for count in range(1, 8)])
    first, _ = Screen(samples.tried()).outputs.values()
    assert first["metadata"][MIME]["cell_ids"] == {"2": "c2", "4": "c4", "5": "c5", "7": "c7"}


def test_the_extension_is_told_only_of_fixes_that_passed_each_with_its_own_cells(monkeypatch):
    monkeypatch.setattr(history, "runs", [Cell("a\r\n  b\r\nc\r\nd", count, f"c{count}") for count in range(1, 8)])
    report = samples.labels()
    first = Advice("one", "Do.", "x", placement="after", site=samples.site("b", line=2, cell=2), trial="passed")
    other = replace(first, fix="y", purpose="alternative", placement="replace", trial="not_run", rerun=[2, 7])
    report.advice, report.rerun = [first, other], [2, 3]
    screen, old = Screen(report), history.runs[0].text
    assert list(screen.view.describe()["fixes"].values()) == [[[2, old, "a\n  b\n  x\nc\nd"], [3, old, old]]]
    other.trial = "passed"
    screen.view.update(report)
    fixes = screen.view.describe()["fixes"]
    assert list(fixes.values())[1] == [[2, old, "a\n  y\nc\nd"], [7, old, old]]
    assert {f"cudadoc-{name}" for name in fixes} <= set(Page(screen.bundles[0]["text/html"]).attribute("class"))


def test_an_update_from_a_thread_replaces_the_report():
    report = samples.labels()
    screen = Screen(report)
    report.replay = Replay("reproduced")
    thread = threading.Thread(target=screen.view.update, args=[report])
    thread.start()
    thread.join()
    assert len(screen.outputs) == 2 and screen.bundles[0][MIME]["replay"]["state"] == "reproduced"


def test_buttons_appear_only_where_they_can_work():
    report = samples.needle()
    assert not Screen(report, on_replay=None).buttons
    screen = Screen(report)
    assert list(screen.buttons) == ["Replay on CPU"]
    report.scan = Scan()
    screen.view.update(report)
    for minute, button in enumerate(screen.buttons.values()):
        screen.request["header"]["date"] = datetime(2030, 1, 1, 0, minute)
        button.click()
    assert screen.clicks == ["replay", "scan"]


def test_clicks_that_waited_behind_a_blocking_replay_start_no_other(monkeypatch):
    started, clock = [], [0]

    def replay():
        started.append(screen.request["header"]["date"].second)
        clock[0] += 20

    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    screen = Screen(samples.needle(), on_replay=replay)
    for seconds in (0, 0.1, 19, 21):
        screen.request["header"]["date"] = datetime(2030, 1, 1) + timedelta(seconds=seconds)
        screen.buttons["Replay on CPU"].click()
    assert started == [0, 21]


def test_the_replay_button_stays_primary_while_a_fix_is_untried():
    report = samples.tried()
    screen = Screen(report)
    button = screen.buttons["Replay on CPU"]
    assert "try the fix" in button.tooltip and button.button_style == "primary"
    report.advice[-1].trial = "passed"  # the check is never tried
    screen.view.update(report)
    assert button.button_style == ""


def offering():
    report = samples.labels()
    report.resume = Resume("offered")
    return report


@pytest.mark.parametrize("state", ["refused", "running", "done", "ended"])
def test_the_resume_button_leads_exactly_while_a_resume_is_offered(state):
    report = offering()
    screen = Screen(report)
    screen.view.busy("Trying the fix", stoppable=True)
    resume, replay = list(screen.buttons.values())[:2]
    assert (resume.description, resume.button_style, resume.disabled) == (RESUME, "primary", False)
    assert replay.button_style == ""
    screen.view.idle()
    report.resume.state = state
    screen.view.update(report)
    resume.click()  # it was on its way
    assert RESUME not in screen.buttons and not screen.clicks
    assert (replay.disabled, replay.button_style == "primary") == (state == "running", state == "refused")


def test_a_resume_starts_only_where_an_interrupt_would_end_it():
    screen = Screen(offering())
    thread = threading.Thread(target=screen.buttons[RESUME].click)
    thread.start()
    thread.join()
    handler = signal.signal(signal.SIGINT, lambda *_: None)  # as while a cell awaits
    try:
        screen.buttons[RESUME].click()
    finally:
        signal.signal(signal.SIGINT, handler)
    (output,) = screen.visible(ipywidgets.Output)
    assert not screen.clicks and str(output.outputs).count("run %cudadoc resume in a cell") == 2


def test_closing_leaves_only_the_output_of_a_resume():
    before = set(live_widgets())
    screen = Screen(offering())
    screen.buttons[RESUME].click()
    screen.view.close()
    box, output = screen.visible(ipywidgets.Widget)
    assert screen.clicks == ["%cudadoc resume"] and not screen.hooks and isinstance(output, ipywidgets.Output)
    assert set(live_widgets()) - before == {part.model_id for part in (box, box.layout, output, output.layout)}


def test_a_running_replay_can_be_stopped_but_not_started_again():
    screen = Screen(samples.labels())
    screen.view.busy("Replaying <b>now</b>", stoppable=True)
    assert "Replaying <b>now</b>" in screen.text and screen.buttons["Replay on CPU"].disabled
    screen.buttons["Replay on CPU"].click()
    screen.buttons["Stop"].click()
    assert screen.clicks == ["stop"]
    screen.view.idle()
    assert "Stop" not in screen.buttons and "Replaying" not in screen.text
    assert not screen.buttons["Replay on CPU"].disabled


def test_a_click_right_after_a_stop_is_no_double_click():
    screen = Screen(samples.labels())
    screen.buttons["Replay on CPU"].click()
    screen.view.busy("Replaying", stoppable=True)
    screen.buttons["Stop"].click()
    screen.view.idle()
    screen.buttons["Replay on CPU"].click()
    assert screen.clicks == ["replay", "stop", "replay"]


def test_a_blocking_replay_says_how_to_stop_it():
    screen = Screen(samples.labels())
    screen.view.busy("Replaying.", stoppable=False)
    assert "Stop" not in screen.buttons and "Interrupting the kernel stops it" in screen.text


@pytest.mark.parametrize("started_by", ["its cell", "a click", "another request", "a resume's button"])
def test_the_widget_shows_what_was_found_after_the_cell_ended(started_by):
    report = samples.labels()
    screen = Screen(report)
    if started_by == "a click":
        screen.buttons["Replay on CPU"].click()
    elif started_by == "another request":
        screen.request = {"header": {"msg_id": "a later one"}}
    elif started_by == "a resume's button":
        screen.request["msg_type"] = "comm_msg"
    report.finding.origin = Origin(variable="labels")
    screen.view.update(report)
    assert ("labels already held the value" in screen.text) == (started_by != "its cell")


def test_stepping_visits_every_bad_position_and_wraps_around():
    report = samples.tokens()
    screen = Screen(report)
    positions = report.finding.bad_positions
    for at in [*positions[1:], positions[0]]:
        screen.buttons["Next"].click()
        assert f"Around indices{at}" in screen.text
    assert "Bad value 1 of 11: 10 at [1, 7]" in screen.text and "<new>" in screen.text
    screen.buttons["Previous"].click()
    screen.view.update(report)
    assert "Bad value 11 of 11: 9 at [5, 39]" in screen.text


def test_the_slice_and_the_position_follow_each_other():
    values = samples.randint(10, 3, 16, 16)
    values[0, 1, 2] = values[2, 3, 4] = 255
    screen = Screen(samples.report_on(values))
    (slices,) = screen.visible(ipywidgets.Dropdown)
    screen.buttons["Next"].click()
    assert slices.label == "Slice [2, :, :]: 1 bad"
    slices.label = "Slice [1, :, :]: valid"
    assert "target[1, :, :]: all valid" in screen.text and "Bad value" not in screen.text
    slices.label = "Slice [0, :, :]: 1 bad"
    assert "Bad value 1 of 2: 255 at [0, 1, 2]" in screen.text


@given(st.lists(st.sampled_from([0, 1, 99, 101, 256]), min_size=2, max_size=6).filter(lambda counts: sum(counts) > 1))
def test_stepping_reaches_every_bad_slice_with_its_own_values(counts):
    values = samples.randint(10, len(counts), 16, 16)
    for number, count in enumerate(counts):
        values[number].view(-1)[256 - count :] = 100 + number
    stops = bad_elements(finding := samples.report_on(values).finding)
    assert {at[0] for at, _ in stops} == {number for number, count in enumerate(counts) if count}
    assert all(int(value) == values[tuple(at)] >= 100 and around(finding.picture, at) for at, value in stops)


def test_a_finding_that_arrives_late_brings_its_controls():
    screen = Screen(samples.unexplained())
    assert "Next" not in screen.buttons
    screen.view.update(samples.mask())
    assert "Next" in screen.buttons and screen.visible(ipywidgets.Dropdown)
    screen.view.update(samples.needle())
    assert "Next" not in screen.buttons and not screen.visible(ipywidgets.Dropdown)


def test_a_picture_that_is_added_in_place_brings_its_controls():
    report, whole = samples.mask(), samples.mask().finding
    report.finding.picture, report.finding.bad_positions = None, []
    screen = Screen(report)
    report.finding.picture, report.finding.bad_positions = whole.picture, whole.bad_positions
    screen.view.update(report)
    assert "Next" in screen.buttons and screen.visible(ipywidgets.Dropdown)


def test_the_copy_button_holds_the_markdown_as_text():
    report = samples.labels()
    report.finding.site = samples.site("x = '</textarea><script>'")
    (copy,) = [Page(part.value) for part in Screen(report).visible(ipywidgets.HTML) if "<textarea" in part.value]
    assert copy.tags == {"button", "textarea"} and copy.text.endswith(to_markdown(report))


def test_each_place_of_each_fix_has_a_copy_button():
    report = samples.tried()
    (copy,) = [Page(part.value) for part in Screen(report).visible(ipywidgets.HTML) if "<textarea" in part.value]
    lines = [line for line in report.advice if line.purpose != "check"]
    assert len(copy.attribute("value")) == len(lines) + 1 == 4
    assert all(
        f"{label}{line.fix}Copy" in copy.text for label, line in zip(copy.attribute("value"), lines, strict=False)
    )


def test_closing_frees_every_widget_and_leaves_the_report():
    before = set(live_widgets())
    screen = Screen(samples.scanned())
    screen.view.close()
    screen.view.busy("Too late", stoppable=True)
    screen.view.update(samples.mask())
    assert set(live_widgets()) == before
    assert MIME in screen.bundles[0] and WIDGET not in screen.bundles[1]


def test_the_report_needs_no_widgets(monkeypatch, take_faults):
    monkeypatch.setitem(sys.modules, "cudadoc.notebook.widgets", None)
    screen = Screen(samples.labels())
    screen.view.update(samples.mask())
    (bundle,) = screen.bundles
    assert bundle[MIME]["finding"]["bad_values"] == [30]
    assert "the buttons" in take_faults()


def test_a_pasted_tensor_does_not_bloat_the_output():
    report = samples.labels()
    report.finding.site = report.error.site = samples.site(f"table[{list(range(100_000))}]")
    assert len(json.dumps(Screen(report).outputs)) < 50_000


def test_a_terminal_gets_the_text_and_then_only_the_changes(capsys):
    report = samples.labels()
    view = ReportView(SimpleNamespace(), report, on_replay=print, on_scan=None, on_stop=print)
    view.show()
    assert "Run %cudadoc replay to run the cell again on CPU and try the fix." in capsys.readouterr().out
    view.busy("Replaying: 1 s", stoppable=False)
    view.busy("Replaying: 2 s", stoppable=False)
    report.replay = Replay("reproduced")
    view.update(report)
    expected = "Replaying: 1 s (Ctrl-C stops it)\n\n  The replay on CPU reproduced the failure.\n"
    assert capsys.readouterr().out == expected
    report.finding.origin = Origin(variable="labels")
    view.update(report)
    assert "labels already held the value" in capsys.readouterr().out  # a page would fold it
