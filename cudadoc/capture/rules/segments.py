"""Operators that cut their input into groups by offsets or counts."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .check import Check, Rule, family, is_integer
from .indexing import embedding


def _offsets(offsets: Tensor, name: str, data: Tensor, data_name: str, dim: int) -> list[Check]:
    return [
        Check(offsets, data, "offset", name, data_name, 0, data.shape[dim], dim),
        Check(offsets, data, "step", name, data_name, 0, None),
    ]


def embedding_bag(weight: Tensor, indices: Tensor, offsets: Tensor, *_: Any, **__: Any) -> list[Check]:
    if not is_integer(offsets) or indices.dim() != 1 or offsets.dim() != 1:
        return []
    return embedding(weight, indices) + _offsets(offsets, "offsets", indices, "input", 0)


def repeat_interleave(repeats: Tensor, output_size: int | None = None, **_: Any) -> list[Check]:
    if output_size is None or not is_integer(repeats):  # without a size, the host reads the repeats and checks them
        return []
    return [
        Check(repeats, None, "nonnegative", "repeats", "", 0, None),
        Check(repeats, None, "total", "repeats", "", output_size, output_size),
    ]


def segment_reduce(
    data: Tensor,
    reduce: str,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    **_: Any,
) -> list[Check]:
    axis %= data.dim()
    if offsets is not None:
        return _offsets(offsets, "offsets", data, "data", axis) if is_integer(offsets) else []
    if lengths is None or not unsafe or not is_integer(lengths):
        return []
    checks = [Check(lengths, data, "nonnegative", "lengths", "data", 0, None)]
    if lengths.dim() == 1:
        checks.append(Check(lengths, data, "total", "lengths", "data", 0, data.shape[axis], axis))
    return checks


def grouped_mm(left: Tensor, right: Tensor, offsets: Tensor | None = None, *_: Any, **__: Any) -> list[Check]:
    if offsets is None or not is_integer(offsets) or left.dim() + right.dim() not in (4, 5):
        return []
    if left.dim() == 3:
        return _offsets(offsets, "offs", right, "mat2", 1)
    return _offsets(offsets, "offs", left, "input", 0 if right.dim() == 3 else 1)


RULES: dict[str, Rule] = {
    **family(Rule("embedding_bag", embedding_bag), "_embedding_bag", "_embedding_bag_forward_only"),
    **family(Rule("repeat_interleave", repeat_interleave), "repeat_interleave.Tensor", "repeat_interleave.Tensor_out"),
    "segment_reduce": Rule("segment_reduce", segment_reduce),
    "_grouped_mm": Rule("grouped_mm", grouped_mm),
}
