"""Opens again the `with` blocks that a stop has closed, where that is known to change nothing."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from ...program.objects import peek
from . import lightning
from .held import Refusal
from .places import Place, is_progress_bar

_REUSABLE = (
    torch.no_grad,
    torch.enable_grad,
    torch.set_grad_enabled,
    torch.inference_mode,
    torch.autocast,
    torch.cuda.device,
    contextlib.nullcontext,
    contextlib.suppress,
)


def reopener(manager: Any, place: Place, code: str, where: str) -> Callable[[], object]:
    """Returns what gives the manager to enter in place of one that has been left. Raises Refusal."""
    if peek.is_a(manager, *_REUSABLE):
        return lambda: manager
    if is_progress_bar(manager):
        return functools.partial(_reopened, manager)
    if reopen := lightning.reopener(manager, place):
        return reopen
    generator = peek.attribute(manager, "gen")  # of `contextlib.contextmanager`, which cannot be entered twice
    match place.package, getattr(generator, "__name__", None):
        case "transformers", "suppress_progress_bars" | "no_sync":
            return contextlib.nullcontext
        case "fastai", "added_cbs":
            return functools.partial(place.locals["self"].added_cbs, place.locals["cbs"])
    raise Refusal(f"the stop has closed `with {code[:60]}` at {where}")


def _reopened(bar: Any) -> Any:
    """Makes a tqdm bar count on after `close`. One that was disabled from the start has no clock."""
    if hasattr(bar, "last_print_t"):
        count, printed, bar.disable = bar.n, bar.last_print_n, False
        bar.reset()
        bar.n, bar.initial, bar.last_print_n = count, count, printed
    return bar
