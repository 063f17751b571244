"""Makes compiled functions run as they were written, so that the guard sees each operator."""

from __future__ import annotations

import sys
import traceback
from types import ModuleType
from typing import Any

from ..intercept import uncompiled

_NEED_DYNAMO = ("torch._higher_order_ops.", "torch.nn.attention.flex_attention", "torch.export")


class _EagerStance:
    """Stands in for the stance that `torch.compiler.set_stance` sets.

    `torch.cond`, `flex_attention` and `torch.export` call Dynamo themselves, and are wrong without it: a tensor that
    a branch closes over would get no gradient. They keep the earlier stance.
    """

    def __init__(self, earlier: Any) -> None:
        self.earlier = earlier
        # Not a decorator: on a torch that lacks what `uncompiled` needs, this module must still be importable.
        type(self).stance = property(uncompiled(_stance_for_caller))  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.earlier, name)


def _stance_for_caller(eager: _EagerStance) -> Any:
    callers = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe()))
    return eager.earlier.stance if any(each.startswith(_NEED_DYNAMO) for each in callers) else "force_eager"


def force(dynamo: ModuleType, wanted: bool) -> None:
    """A stance that the user sets in the meantime stays."""
    current = dynamo.eval_frame._stance
    if wanted != isinstance(current, _EagerStance):
        dynamo.eval_frame._stance = _EagerStance(current) if wanted else current.earlier
