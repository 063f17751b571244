"""Operators that look up or write by index."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .check import Check, Rule, family, is_integer


def _along(table: Tensor, dim: int, index: Tensor, wraps: bool = False) -> list[Check]:
    rank = table.dim()
    if not is_integer(index) or not -max(rank, 1) <= dim < max(rank, 1):
        return []
    size = table.shape[dim] if rank else 1
    return [
        Check(index, table, "index", "index", "input", -size if wraps else 0, size - 1, dim % rank if rank else None)
    ]


def embedding(weight: Tensor, indices: Tensor, *_: Any, **__: Any) -> list[Check]:
    if not is_integer(indices) or weight.dim() != 2 or not weight.numel():
        return []
    return [Check(indices, weight, "token", "input", "weight", 0, weight.shape[0] - 1, 0)]


def embedding_backward(grad: Tensor, indices: Tensor, rows: int, *_: Any, **__: Any) -> list[Check]:
    return [Check(indices, None, "token", "input", "", 0, rows - 1)] if is_integer(indices) and grad.numel() else []


def embedding_renorm(weight: Tensor, indices: Tensor, *_: Any, **__: Any) -> list[Check]:
    return [check._replace(low=-len(weight)) for check in embedding(weight, indices)]


def index_select(table: Tensor, dim: int, index: Tensor, **_: Any) -> list[Check]:
    return _along(table, dim, index) if table.numel() else []


def gather_or_scatter(table: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> list[Check]:
    return _along(table, dim, index) if isinstance(dim, int) else []


def index_write(table: Tensor, dim: int, index: Tensor, source: Tensor, *_: Any, **__: Any) -> list[Check]:
    return _along(table, dim, index) if source.numel() else []


def index_fill(table: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> list[Check]:
    return _along(table, dim, index, wraps=True) if table.numel() else []


def subscript(table: Tensor, indices: Sequence[Tensor | None], *_: Any, **__: Any) -> list[Check]:
    if not table.numel():
        return []
    checks, dim = [], 0
    for index in indices:
        if index is None:
            dim += 1
        elif index.dtype in (torch.bool, torch.uint8):  # a mask
            dim += index.dim()
        elif not index.numel():  # the indices broadcast to nothing
            return []
        else:
            checks += _along(table, dim, index, wraps=True)
            dim += 1
    return checks


def flat_index(table: Tensor, index: Tensor, *_: Any, **__: Any) -> list[Check]:
    size = table.numel()
    return [Check(index, table, "index", "index", "input", -size, size - 1)] if size and is_integer(index) else []


def one_hot(classes: Tensor, count: int = -1) -> list[Check]:
    if classes.dtype != torch.int64 or not classes.numel() or (count < 1 and count != -1):
        return []
    return [Check(classes, None, "label", "input", "", 0, None if count == -1 else count - 1)]


def masked_scatter(target: Tensor, mask: Tensor, source: Tensor, **_: Any) -> list[Check]:
    if mask.dtype != torch.bool:
        return []
    mask = torch.broadcast_tensors(mask, target)[0]
    if mask.numel() <= source.numel():
        return []
    return [Check(mask, source, "mask_total", "mask", "source", 0, source.numel())]


def max_unpool(values: Tensor, indices: Tensor, output_size: Sequence[int], *_: Any, **__: Any) -> list[Check]:
    size = math.prod(output_size)
    return (
        [Check(indices, values, "index", "indices", "input", 0, size - 1)] if size > 0 and is_integer(indices) else []
    )


def _pool_backward(name: str, spatial_dims: int, *operators: str, unchecked: bool = True) -> dict[str, Rule]:
    def checks(grad: Tensor, pooled_from: Tensor, *rest: Any, **_: Any) -> list[Check]:
        size, indices = math.prod(pooled_from.shape[-spatial_dims:]), rest[-1]
        lowest = -1 if unchecked else 0  # -1 marks a window that has no winner
        return (
            [Check(indices, pooled_from, "index", "indices", "input", lowest, size - 1)] if is_integer(indices) else []
        )

    return family(Rule(name, checks, unchecked), *operators)


def lu_unpack(factors: Tensor, pivots: Tensor, data: bool = True, unpack: bool = True, **_: Any) -> list[Check]:
    if not unpack or not is_integer(pivots) or factors.dim() < 2:
        return []
    return [Check(pivots, factors, "index", "LU_pivots", "LU_data", 1, factors.shape[-2])]


_RENORM_ASSERTS = torch.__version__ >= "2.14"

RULES: dict[str, Rule] = {
    "embedding": Rule("embedding", embedding),
    "embedding_dense_backward": Rule("embedding", embedding_backward, unchecked=True),
    **family(Rule("embedding", embedding_renorm, not _RENORM_ASSERTS), "embedding_renorm", "embedding_renorm_"),
    "index_select": Rule("index_select", index_select),
    **family(Rule("index", subscript), "index", "_unsafe_index"),
    **family(Rule("index_put", subscript), "index_put", "index_put_", "_unsafe_index_put"),
    **family(Rule("index_put", subscript), "_index_put_impl", "_index_put_impl_"),
    "gather": Rule("gather", gather_or_scatter),
    **{
        name + suffix: Rule(name + suffix, checks)
        for name, checks in {
            "scatter": gather_or_scatter,
            "scatter_add": gather_or_scatter,
            "scatter_reduce": gather_or_scatter,
            "index_add": index_write,
            "index_reduce": index_write,
            "index_copy": index_write,
            "index_fill": index_fill,
            "put": flat_index,
            "masked_scatter": masked_scatter,
        }.items()
        for suffix in ("", "_")
    },
    "take": Rule("take", flat_index),
    "one_hot": Rule("one_hot", one_hot),
    "max_unpool2d": Rule("max_unpool2d", max_unpool),
    "max_unpool3d": Rule("max_unpool3d", max_unpool),
    **_pool_backward("max_pool2d", 2, "max_pool2d_with_indices_backward", "adaptive_max_pool2d_backward"),
    **_pool_backward("max_pool3d", 3, "max_pool3d_with_indices_backward", "adaptive_max_pool3d_backward"),
    **_pool_backward("fractional_max_pool2d", 2, "fractional_max_pool2d_backward", unchecked=False),
    **_pool_backward("fractional_max_pool3d", 3, "fractional_max_pool3d_backward", unchecked=False),
    "lu_unpack": Rule("lu_unpack", lu_unpack, unchecked=True),
}
