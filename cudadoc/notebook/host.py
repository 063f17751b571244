"""Tells which front end the kernel serves."""

from __future__ import annotations

from IPython.core.getipython import get_ipython


def in_colab() -> bool:
    """Says whether this is Colab, by the shell's class: Kaggle's image has Colab's package and variables too."""
    return any(kind.__module__.startswith("google.colab") for kind in type(get_ipython()).__mro__)
