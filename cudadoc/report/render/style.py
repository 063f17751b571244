"""The report's look.

Untrusted notebooks drop style sheets, `var()`, `currentColor` and, in some versions, `gap`. So styles are inline, text
keeps the colour of the theme, and everything else is a translucent tint that suits both light and dark.
"""

RED = "229,57,53"
BLUE = "66,133,214"
AMBER = "232,160,20"
GREY = "128,128,128"

MONO = "font-family:Menlo,Consolas,monospace"
QUIET = "opacity:0.75"
SMALL = "font-size:12px;line-height:1.4"
WRAPPING = "display:flex;flex-wrap:wrap;align-items:flex-start"
# A border, since an underline would hide the underscores of a name or a token.
BAD_LOOK = f"background-color:rgba({RED},0.22);font-weight:bold;border-bottom:2px solid rgb({RED})"
# Keeps MathJax away from dollar signs in the user's text.
NO_MATH = "tex2jax_ignore mathjax_ignore"


def tint(colour: str, strength: float) -> str:
    return f"background-color:rgba({colour},{strength})"


def element(tag: str, style: str, content: str = "", attributes: str = "") -> str:
    """Returns an HTML element. The caller has escaped `content` and `attributes`."""
    opening = f"{tag} {attributes}" if attributes else tag
    return f'<{opening} style="{style}">{content}</{tag}>'


def table_of(rows: list[list[str]], style: str = "border-collapse:collapse") -> str:
    """Returns a table of these cells, without the centring and the stripes that front ends add."""
    content = "".join(element("tr", "background:transparent;border:none", "".join(cells)) for cells in rows)
    plain = "border:none;margin:0;table-layout:auto;width:auto;font-size:inherit;color:inherit"
    return element("table", f"{plain};{style}", content)
