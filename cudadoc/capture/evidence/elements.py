"""Small questions about the elements of a CPU tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

NON_FINITE = {"-inf": torch.isneginf, "inf": torch.isposinf, "nan": torch.isnan}


def widen(values: Tensor) -> Tensor:
    return values.double() if values.is_floating_point() else values.long()


def first_true(flags: Tensor, count: int) -> list[int]:
    """Returns the flat positions of the first `count` True elements."""
    return flags.reshape(-1).nonzero()[:count, 0].tolist()


def unravel(flat: int, shape: Sequence[int]) -> list[int]:
    """Turns a flat position into an index for each dimension."""
    position = []
    for size in reversed(shape):
        flat, index = divmod(flat, size)
        position.append(index)
    return position[::-1]
