"""One table of rules: for each operator that can fail on the GPU, which argument must lie in which range.

A rule takes the operator's own arguments, less those left at their defaults, and returns `Check`s. It returns none
when no kernel would read the argument, or when PyTorch rejects the call on the host with an ordinary error.
"""

from collections.abc import Iterator

import torch

from ...support import torch_internals
from ...support.torch_internals import OpOverload
from . import indexing, losses, sampling
from .check import Bounds, Check, Rule

__all__ = ["RULES", "Bounds", "Check", "Rule", "covered_operators"]

# The key is an operator's name, for all its overloads, or one overload's.
RULES: dict[str, Rule] = {**indexing.RULES, **losses.RULES, **sampling.RULES}


def covered_operators() -> Iterator[tuple[OpOverload, Rule]]:
    """Yields every overload of the installed torch that has a rule."""
    for name in dict.fromkeys(key.partition(".")[0] for key in RULES):
        packet = getattr(torch.ops.aten, name, None)
        for overload in packet.overloads() if packet is not None else ():
            operator = getattr(packet, overload)
            rule = RULES.get(f"{name}.{overload}", RULES.get(name))
            # Some overloads exist for TorchScript alone, and those on named dimensions call the plain ones.
            if rule and torch_internals.has_kernel(operator.name()) and "dimname" not in overload:
                yield operator, rule
