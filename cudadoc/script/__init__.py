"""cudadoc outside a notebook: `cudadoc run`, `cudadoc show` and `with cudadoc.watch():`.

Only `inspection` imports torch, and it is itself imported late, so that a script's own set-up comes first.
"""

from .context_manager import watch
from .run import status

__all__ = ["status", "watch"]
