"""The advice for a stop of `%%cudadebug --nan`. It names an operator only where a replay saw it make the value."""

import re
from dataclasses import replace

import torch

from ....program.objects import peek
from ....report.render.words import number
from ..facts import Facts
from ..hypothesis import Hypothesis
from ..phrases import quoted, some
from . import non_finite

_DIVERGED = 1e4  # the size of a weight
_STEEP = re.compile("sqrt|pow|norm|dist|std|acos|asin|atan|log|div|reciprocal")


def explain(facts: Facts) -> list[Hypothesis]:
    """Returns the readings, in words alone: a trial cannot judge a line for such a stop."""
    found, origin = facts.non_finite, facts.origin
    if found.bad_parameters:
        text = "The weights held NaN or inf before this step. Load a checkpoint or build the model again."
        return [Hypothesis("nan_in_weights", text, [], "shown")]
    if not found.first:
        holder = f"`{origin.variable}`" if origin.variable else "The data" if origin.samples else None
        text = f"{holder} already holds NaN or inf. Find out why those values are missing, and fill or drop them."
        return [Hypothesis("nan_in_inputs", text, [], "shown")] if holder else []
    if (largest := max(map(_largest, found.parameters.values()), default=0)) >= _DIVERGED:
        text = f"The weights reach {number(largest)}, so training has probably diverged. Lower the learning rate, "
        return [Hypothesis("diverged", text + "scale the inputs to about 1, and build the model again.")]
    if known := [*non_finite.float16_overflow(facts), *non_finite.fully_masked_softmax(facts)][:1]:
        return [replace(each, remedies=[]) for each in known]
    text = f"The first NaN or inf came from `{found.operator}`. {non_finite.requirement_of(found.operator)}"
    if facts.finding.backward and _STEEP.search(found.operator):
        text = f"`{found.operator}` has no finite derivative at some inputs, such as zero. Keep its input away from "
        text += "them, as with a small epsilon."
    elif facts.finding.backward:
        text = (
            f"The gradient probably overflowed in `{found.operator}`. Look at the size of its inputs and of the loss."
        )
    elif found.operator.startswith("nll_loss"):
        text = "Probably every label in this batch is ignored, so the mean is 0/0, or a mask hides a label's class."
    return [Hypothesis("nan_from_arithmetic", text, [], "shown")]


def spoiled_statistics(facts: Facts) -> list[str]:
    """Returns a sentence on the running statistics that hold NaN or inf, since the forward pass writes those."""
    names = [
        f"{path}.{name}".removesuffix(".")
        for path, model, _ in facts.namespace.models
        for name, module in torch.nn.Module.named_modules(model)
        if any(facts.reader.has_non_finite(peek.attribute(module, key)) for key in ("running_mean", "running_var"))
    ]
    text = "hold NaN or inf, so the model would give NaN in eval mode. Call `reset_running_stats()` on each such layer."
    return [f"The running statistics of {some(map(quoted, dict.fromkeys(names)))} {text}"] if names else []


def _largest(parameter: torch.Tensor) -> float:
    is_readable = type(parameter) is torch.nn.Parameter and parameter.requires_grad and not parameter.is_meta
    return float(torch.linalg.vector_norm(parameter.detach(), torch.inf)) if is_readable and parameter.numel() else 0
