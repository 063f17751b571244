"""Walks the elements of a CPU tensor with little memory: `nonzero()` of a whole one could take gigabytes."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

_CHUNK = 2**20


def chunks(tensor: Tensor) -> Sequence[Tensor]:
    flat_chunks: Sequence[Tensor] = tensor.reshape(-1).split(_CHUNK)
    return flat_chunks


def widen(values: Tensor) -> Tensor:
    return values.double() if values.is_floating_point() else values.long()


def first_true(flags: Tensor, count: int) -> list[int]:
    """The flat positions of the first few True elements."""
    found: list[int] = []
    for number, chunk in enumerate(chunks(flags)):
        found += (chunk.nonzero()[: count - len(found), 0] + number * _CHUNK).tolist()
        if len(found) == count:
            break
    return found


def unravel(flat: int, shape: Sequence[int]) -> list[int]:
    position = []
    for size in reversed(shape):
        flat, index = divmod(flat, size)
        position.append(index)
    return position[::-1]
