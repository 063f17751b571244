"""Shows a report as text, HTML or Markdown. It imports neither torch nor IPython.

`outline` decides what is said, once; `text`, `html` and `markdown` only decide how it looks.
"""

from .html import to_html, to_page
from .markdown import to_markdown
from .text import to_text
from .words import headline, reminder

__all__ = ["headline", "reminder", "to_html", "to_markdown", "to_page", "to_text"]
