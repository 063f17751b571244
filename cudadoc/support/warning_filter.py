"""Hides warnings during cudadoc's own work, without changing which ones the user's program shows."""

import contextlib
import re
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def ignoring(category: type[Warning] = Warning, module: str | None = None) -> Iterator[None]:
    """Ignores warnings of this category, from one module or from all.

    `warnings.catch_warnings` can lose another thread's filter, and makes Python repeat warnings that it has shown.
    """
    filters: list[object] = warnings.filters  # type: ignore[assignment]
    filters.insert(0, entry := ("ignore", None, category, module and re.compile(re.escape(module)), 0))
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # another thread has reset the filters
            filters.remove(entry)
