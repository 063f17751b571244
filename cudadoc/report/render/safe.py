"""Keeps the user's text as text, wherever it is shown."""

import html
import re

# Controls other than tab and newline, marks that reorder text, line separators, and surrogates, which UTF-8 refuses.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""Spells out each character that a terminal would obey, as in `\x1b`. Tabs and newlines stay."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def clip(text: str, limit: int) -> str:
    """Shortens a text that is over the limit to its start and its end."""
    return text if len(text) <= limit else text[: limit * 2 // 3] + " ... " + text[len(text) - limit // 3 + 5 :]


def one_line(text: str, limit: int = 600) -> str:
    """Returns the text on one printable line, so that it cannot pass for further lines of the report."""
    return clip(printable(clip(text, limit)).replace("\n", r"\n").replace("\t", " "), limit)


def escape(text: str) -> str:
    """Makes the text safe for an HTML element or a quoted attribute."""
    return html.escape(printable(text))
