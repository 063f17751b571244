"""cudadoc outside a notebook: `cudadoc run`, `cudadoc show` and `with cudadoc.watch():`.

Only `inspection` imports torch, and it is itself imported late, so that a script's own set-up comes first.
"""

from .watching import status, watch

__all__ = ["status", "watch"]
