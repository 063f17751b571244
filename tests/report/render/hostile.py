"""Strategies for reports whose every text may be markup, and readers that tell what a rendering would do."""

import dataclasses
import functools
import types
import typing
from html.parser import HTMLParser

from hypothesis import strategies as st

from cudadoc.report import Finding, Report
from tests.report.render import samples

PIECES = [
    *["<script>alert(1)</script>", "<img src=x onerror=alert(1)>", "</pre></div><blink>", '" onclick="x', "' id='x"],
    *["<!--", "&lt;", "</textarea>", "[x](javascript:alert(1))", "![x](x.png)", "[x]: x", "<http://x.invalid>"],
    *["`", "``", "```", "~~~", "*", "_", "|", "\\", "# ", "> ", "- ", "1. ", "===", "$x$", "{time}", "    ", " "],
    *["\n", "\n\n", "\r", "\t", "\x00", "\x1b[2J", "\x1b]52;c;eA==\x07", "\x9b", "\u202e", "\u2028", "\ud800", "表"],
]
TEXT = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
_KINDS = "index token label probability weight nonnegative offset step row_total mask_total total assertion"
# Fields that choose between wordings.
_CHOICES = {
    "kind": f"{_KINDS} strip tokens mask grid",
    "state": "not_run running reproduced not_reproduced timed_out cancelled failed done offered refused ended "
    "valid bad ignored",
    "evidence": "recorded replayed guarded protected",
    "context": "lost alive ended",
}
_hints = functools.cache(typing.get_type_hints)
_SIMPLE = {
    str: TEXT,
    bool: st.booleans(),
    int: st.integers(-2, 6) | st.sampled_from([255, 2**63 - 1, -(2**63)]),
    float: st.floats(allow_nan=False, allow_infinity=False),
    type(None): st.none(),
}


@st.composite
def _instances(draw, kind):
    return kind(**{name: draw(_any(hint, name)) for name, hint in _hints(kind).items()})


@functools.cache
def _any(kind, name=""):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if name == "format":
        return st.just(1)
    if name in _CHOICES:
        return st.sampled_from(_CHOICES[name].split()) | TEXT
    if origin in (typing.Union, types.UnionType):
        return st.one_of(map(_any, arguments))
    if origin is typing.Literal:  # a later release may have stored any other value
        return st.sampled_from(arguments) | TEXT
    if origin is list:
        return st.lists(_any(arguments[0]), max_size=3)
    if origin is dict:
        return st.dictionaries(*map(_any, arguments), max_size=3)
    if dataclasses.is_dataclass(kind):
        return _instances(kind)
    return _SIMPLE[kind]


@st.composite
def _with_a_real_picture(draw):
    report = draw(_any(Report))
    report.finding = draw(_any(Finding))
    real = draw(st.sampled_from([samples.tokens, samples.mask, samples.labels]))().finding
    real.picture.tokens = {str(number): draw(TEXT) for number in range(11)}
    report.finding.picture, report.finding.bad_positions = real.picture, real.bad_positions
    return report


# Well typed, as `Report.from_dict` demands, but otherwise anything that a damaged file could hold.
REPORTS = _any(Report) | _with_a_real_picture()


class Page(HTMLParser):
    """The elements and the text that a browser would make of some HTML."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.text, self.unclosed = [], "", []
        self.feed(html)
        self.close()

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self.unclosed += [tag] * (tag not in ("img", "meta"))

    def handle_endtag(self, tag):
        assert self.unclosed.pop() == tag

    def handle_comment(self, data):
        self.elements.append(("comment", {}))

    def handle_data(self, data):
        self.text += data

    @property
    def tags(self):
        return {tag for tag, _ in self.elements}

    def attribute(self, name):
        return [attributes[name] for _, attributes in self.elements if name in attributes]
