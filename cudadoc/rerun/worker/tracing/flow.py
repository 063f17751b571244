"""How one operator passes its inputs' trails on to its result."""

from __future__ import annotations

import functools
import math
import re
from typing import Any, NamedTuple

import torch

from ....support import torch_internals
from .trail import Extent, Root, Seen, StorageHistory, Trail

_FROM_FIRST = """_to_copy _unique _unique2 _unsafe_index amax amin clone constant_pad_nd embedding flip gather index
index_select masked_select max min repeat repeat_interleave roll sort take topk tril triu unique_consecutive
unique_dim"""
# The arguments whose values an operator hands on as they are.
_CARRIED: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(_FROM_FIRST.split(), (0,)),
    **dict.fromkeys(("cat", "stack", "clamp", "clamp_min", "clamp_max"), (0,)),
    **dict.fromkeys(("maximum", "minimum", "select_scatter", "slice_scatter"), (0, 1)),
    **dict.fromkeys(("index_put", "_index_put_impl", "masked_fill", "masked_scatter", "put"), (0, 2)),
    **dict.fromkeys(("scatter", "index_copy", "index_fill"), (0, 3)),
    "where": (1, 2),
    "copy": (1,),
    "fill": (1,),
}
_RESAMPLES = re.compile("upsample_nearest|_upsample_nearest|reflection_pad|replication_pad")
_INDEX_TYPES = (torch.int64, torch.int32)
_DERIVES = re.compile("cumsum|upsample|_upsample|grid_sampler|avg_pool|floor_divide|_softmax")


class Operator(NamedTuple):
    name: str  # "aten::add_"
    is_view: bool
    writes: tuple[tuple[int, str], ...]  # the position and name of each argument that it changes
    carried: tuple[int, ...]
    derives: bool  # each result follows from the corresponding part of its largest input
    uninitialised: bool


@functools.cache
def operator_of(overload: Any) -> Operator:
    schema = torch_internals.schema_of(overload)
    stem = schema.name.partition("::")[2].removesuffix("_")
    writes = [(n, each.name) for n, each in enumerate(schema.arguments) if each.alias_info and each.alias_info.is_write]
    reshapes = torch.Tag.inplace_view in overload.tags or stem in ("_unsafe_view", "set", "resize")
    is_view = (overload.is_view or reshapes) and stem != "lift_fresh"
    carried = (0,) if _RESAMPLES.match(stem) else _CARRIED.get(stem, ())
    derives = torch.Tag.pointwise in overload.tags or bool(_DERIVES.match(stem)) or stem.startswith("_foreach_")
    return Operator(schema.name, is_view, tuple(writes), carried, derives, "empty" in stem)


class OperatorInput(NamedTuple):
    position: int
    size: int
    history: StorageHistory


def result_history(
    operator: Operator, seen: Seen, inputs: list[OperatorInput], extent: Extent, has_non_finite_scalar: bool
) -> StorageHistory:
    """Returns a result's history. `has_non_finite_scalar` says that the call spelled out a NaN or inf, as masks do."""
    made = Trail(root=Root() if operator.name == "aten::lift_fresh" else None).then(seen)
    non_finite = [each.history for each in inputs if not each.history.extent.finite]
    carriers = [each.history for each in inputs if each.position in operator.carried]
    carried = seen._replace(role="written" if operator.writes else "carried")
    if non_finite and operator.name == "aten::_to_copy" and not seen.dtype.is_floating_point:  # NaN becomes ±9.2e18
        low = high = non_finite[0].non_finite.then(carried)._replace(from_non_finite=True)
    elif (with_nan := list(filter(_has_nan_or_posinf, non_finite))) and seen.dtype in _INDEX_TYPES:  # as by bucketize
        low = high = with_nan[0].non_finite.then(seen._replace(role="changed"))._replace(from_non_finite=True)
    elif operator.name == "aten::_to_copy" and carriers:
        low, high = carriers[0].low.then(carried), carriers[0].high.then(carried)
    elif operator.carried:
        lows = [each for each in carriers if each.extent.low <= extent.low <= each.extent.high]
        highs = [each for each in carriers if each.extent.low <= extent.high <= each.extent.high]
        low = _carry(max(lows, key=lambda each: each.extent.low).low, carried, inputs) if lows else made
        high = _carry(min(highs, key=lambda each: each.extent.high).high, carried, inputs) if highs else made
    elif operator.derives and inputs:
        source = max(inputs, key=lambda each: each.size).history
        changed = seen._replace(role="changed", before=source.extent)
        low = source.low.then(changed)
        high = low if source.high is source.low else source.high.then(changed)
    else:
        low = high = made
    if extent.finite or (not non_finite and (has_non_finite_scalar or not inputs)):
        return StorageHistory(extent, low, high, made)
    return StorageHistory(extent, low, high, _non_finite(seen, non_finite, extent))


def _carry(trail: Trail, seen: Seen, inputs: list[OperatorInput]) -> Trail:
    """Adds the step to the trail, unless it is a write in place that left the value where it was."""
    own = inputs[0].history if inputs and inputs[0].position == 0 else None
    untouched = seen.role == "written" and own is not None and (trail is own.low or trail is own.high)
    return trail if untouched else trail.then(seen)


def _non_finite(seen: Seen, non_finite: list[StorageHistory], extent: Extent) -> Trail:
    if not non_finite:
        return Trail(first_non_finite=seen).then(seen)
    source = max(non_finite, key=lambda each: (each.non_finite.first_non_finite is not None, _has_nan_or_posinf(each)))
    trail = source.non_finite
    # A mask's -inf may have become NaN.
    if extent.has_nan and trail.first_non_finite is None and not _has_nan_or_posinf(source):
        return trail._replace(first_non_finite=seen).then(seen._replace(role="changed"))
    return trail.then(seen._replace(role="carried"))


def _has_nan_or_posinf(history: StorageHistory) -> bool:
    """Says whether it holds NaN or +inf. Unlike -inf in a mask, nobody writes those on purpose."""
    return not history.extent.high < math.inf
