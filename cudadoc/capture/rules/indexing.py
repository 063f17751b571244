"""Operators that look up or write by index, and those that cut their input into groups by offsets or counts."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...support import torch_internals
from .check import Bounds, Check, Rule, as_uploaded, bounded, checks_within, family, is_integer

_MASKS = (torch.bool, torch.uint8)
_EMBEDDING = Bounds("token", index_at=1, table_at=0, dim=0)
_ALONG_DIM = Bounds("index", index_at=2, table_at=0, dim_at=1)
_ALONG_DIM_WRAPPING = _ALONG_DIM._replace(wraps=True)
_SUBSCRIPT = Bounds("index", index_at=1, table_at=0, wraps=True, one_per_dim=True)


def _follows_its_forward() -> bool:
    """Says whether autograd is passing back indices that the forward call made or checked, which need no check."""
    node = torch_internals.current_autograd_node and torch_internals.current_autograd_node()
    name = type(node).__name__
    return name == "EmbeddingBackward0" or ("MaxPool" in name and name.endswith("Backward0"))


def _has_columns(weight: Tensor, *_: Any) -> bool:
    shape = weight.shape
    return len(shape) == 2 and shape[1] > 0


def _selects_something(table: Tensor, dim: int, *_: Any) -> bool:
    """Says whether the result has elements, so that a kernel runs. Even an empty table can give such a result."""
    return table.numel() > 0 or (table.shape.count(0) == 1 and not table.shape[dim])


def _has_source(table: Tensor, dim: int, index: Tensor, source: Tensor, *_: Any) -> bool:
    return source.numel() > 0


def _has_elements(table: Tensor, *_: Any) -> bool:
    return table.numel() > 0


embedding = checks_within(_EMBEDDING, _has_columns)
_along_wrapping = checks_within(_ALONG_DIM_WRAPPING)


def embedding_backward(grad: Tensor, indices: Tensor, rows: int, padding: int, *_: Any, **__: Any) -> list[Check]:
    if _follows_its_forward() or not is_integer(indices) or not grad.numel():
        return []
    return [Check(indices, None, "token", "input", "", 0, rows - 1, None, None if padding == -1 else padding)]


def embedding_renorm(weight: Tensor, indices: Tensor, *_: Any, **__: Any) -> list[Check]:
    return [check._replace(low=-weight.shape[0]) for check in embedding(weight, indices)]


def subscript(table: Tensor, indices: Sequence[Tensor | None], *_: Any, **__: Any) -> list[Check]:
    if not table.numel():
        return []
    checks, masks, dim = [], [], 0
    for index in indices:
        if index is None:
            dim += 1
        elif index.dtype in _MASKS:
            masks.append(index)
            dim += index.dim()
        elif not index.numel():  # the indices broadcast to nothing
            return []
        else:
            checks += [as_uploaded(check, table) for check in _along_wrapping(table, dim, index)]
            dim += 1
    if masks and all(check.tensor.shape[-1:] in ((), (1,)) for check in checks):
        # Beside a mask that selects nothing, these are never read. Masks make the operator wait, so it is not captured.
        for mask in masks:
            checks = [_unless_empty(check, mask) for check in checks]
    return checks


def _unless_empty(check: Check, mask: Tensor) -> Check:
    """Makes the checked index zero if the mask selects nothing, without waiting to learn whether it does."""
    index = check.tensor.to(mask.device, non_blocking=True) if mask.is_cuda else check.tensor
    return check._replace(tensor=index * mask.any(), made_from=check.argument)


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
    whole = torch.broadcast_tensors(mask, target)[0]
    if whole.numel() <= source.numel():
        return []
    return [Check(whole, source, "mask_total", "mask", "source", 0, source.numel(), made_from=mask)]


def max_unpool(values: Tensor, indices: Tensor, output_size: Sequence[int], *_: Any, **__: Any) -> list[Check]:
    size = math.prod(output_size)
    if size <= 0 or not is_integer(indices):
        return []
    return [Check(indices, values, "index", "indices", "input", 0, size - 1)]


def _pool_backward(name: str, spatial_dims: int, *operators: str, unchecked: bool = True) -> dict[str, Rule]:
    def checks(grad: Tensor, pooled_from: Tensor, *rest: Any, **_: Any) -> list[Check]:
        if _follows_its_forward() or not is_integer(indices := rest[-1]):
            return []
        size = math.prod(pooled_from.shape[-spatial_dims:])
        lowest = -1 if unchecked else 0  # -1 marks a window that has no winner
        return [Check(indices, pooled_from, "index", "indices", "input", lowest, size - 1)]

    return family(Rule(name, checks, unchecked), *operators)


def lu_unpack(factors: Tensor, pivots: Tensor, data: bool = True, unpack: bool = True, **_: Any) -> list[Check]:
    if not unpack or not is_integer(pivots) or factors.dim() < 2:
        return []
    return [Check(pivots, factors, "index", "LU_pivots", "LU_data", 1, factors.shape[-2])]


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


def _also_in_place(rule: Rule, *names: str) -> dict[str, Rule]:
    return {name + suffix: rule._replace(call=name + suffix) for name in names for suffix in ("", "_")}


_RENORM_ASSERTS = torch.__version__ >= "2.14"
_INDEX_PUT = Rule("index_put", subscript, bounds=_SUBSCRIPT)

RULES: dict[str, Rule] = {
    "embedding": Rule("embedding", embedding, bounds=_EMBEDDING),
    "embedding_dense_backward": Rule("embedding", embedding_backward, unchecked=True),
    **family(Rule("embedding", embedding_renorm, not _RENORM_ASSERTS), "embedding_renorm", "embedding_renorm_"),
    "index_select": bounded("index_select", _ALONG_DIM, _selects_something),
    **family(Rule("index", subscript, bounds=_SUBSCRIPT), "index", "_unsafe_index"),
    **family(_INDEX_PUT, "index_put", "index_put_", "_unsafe_index_put", "_index_put_impl", "_index_put_impl_"),
    "gather": bounded("gather", _ALONG_DIM),
    **_also_in_place(bounded("scatter", _ALONG_DIM), "scatter", "scatter_add", "scatter_reduce"),
    **_also_in_place(bounded("index_add", _ALONG_DIM, _has_source), "index_add", "index_reduce", "index_copy"),
    **_also_in_place(bounded("index_fill", _ALONG_DIM_WRAPPING, _has_elements), "index_fill"),
    **_also_in_place(Rule("put", flat_index), "put"),
    **_also_in_place(Rule("masked_scatter", masked_scatter), "masked_scatter"),
    "take": Rule("take", flat_index),
    "one_hot": Rule("one_hot", one_hot),
    "max_unpool2d": Rule("max_unpool2d", max_unpool),
    "max_unpool3d": Rule("max_unpool3d", max_unpool),
    **_pool_backward("max_pool2d", 2, "max_pool2d_with_indices_backward", "adaptive_max_pool2d_backward"),
    **_pool_backward("max_pool3d", 3, "max_pool3d_with_indices_backward", "adaptive_max_pool3d_backward"),
    **_pool_backward("fractional_max_pool2d", 2, "fractional_max_pool2d_backward", unchecked=False),
    **_pool_backward("fractional_max_pool3d", 3, "fractional_max_pool3d_backward", unchecked=False),
    "lu_unpack": Rule("lu_unpack", lu_unpack, unchecked=True),
    **family(Rule("embedding_bag", embedding_bag), "_embedding_bag", "_embedding_bag_forward_only"),
    **family(Rule("repeat_interleave", repeat_interleave), "repeat_interleave.Tensor", "repeat_interleave.Tensor_out"),
    "segment_reduce": Rule("segment_reduce", segment_reduce),
    "_grouped_mm": Rule("grouped_mm", grouped_mm),
}
