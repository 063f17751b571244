"""Walks the elements of a CPU tensor with little memory: `nonzero()` of a whole one could take gigabytes."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

NON_FINITE = {"-inf": torch.isneginf, "inf": torch.isposinf, "nan": torch.isnan}
_CHUNK = 2**20


class ValueSpan:
    """The lowest, the highest and the distinct ones of the finite values that it has been given."""

    def __init__(self, most_distinct: int) -> None:
        self.low, self.high = math.inf, -math.inf
        self.distinct: Tensor | None = torch.empty(0, dtype=torch.int64, device="cpu") if most_distinct else None
        self._most_distinct = most_distinct  # with more, `distinct` is None

    def add(self, values: Tensor) -> None:
        if not len(values):
            return
        self.low, self.high = min(self.low, values.min().item()), max(self.high, values.max().item())
        if self.distinct is not None:
            distinct = torch.cat([self.distinct, values]).unique()
            self.distinct = distinct if len(distinct) <= self._most_distinct else None


def chunks(tensor: Tensor) -> Iterator[Tensor]:
    yield from tensor.reshape(-1).split(_CHUNK)


def widen(values: Tensor) -> Tensor:
    return values.double() if values.is_floating_point() else values.long()


def first_true(flags: Tensor, count: int) -> list[int]:
    """Returns the flat positions of the first `count` True elements."""
    found: list[int] = []
    for number, chunk in enumerate(chunks(flags)):
        found += (chunk.nonzero()[: count - len(found), 0] + number * _CHUNK).tolist()
        if len(found) == count:
            break
    return found


def unravel(flat: int, shape: Sequence[int]) -> list[int]:
    """Turns a flat position into an index for each dimension."""
    position = []
    for size in reversed(shape):
        flat, index = divmod(flat, size)
        position.append(index)
    return position[::-1]
