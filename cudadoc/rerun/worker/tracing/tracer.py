"""Sees every operator in the replay, and keeps the history of each storage that it writes, in constant space.

A value out of range is too low, too high or not finite. So each storage keeps three trails and no more: that of its
lowest value, of its highest, and of its NaN or inf.
"""

import collections
import functools
import inspect
import math
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ....explain.samples.fields import leaves
from ....program.source import frames
from ....snapshot.loading import is_stand_in
from ....support import torch_internals
from ....support.torch_internals import TorchDispatchMode
from ..cpu_cuda import precision

_MAX_STEPS = 8
_MAX_OPERATORS = 16
_MAX_NODES = 100_000
_COLLATING = ("aten::stack", "aten::cat", "aten::lift_fresh")
_CUTTING = ("aten::slice", "aten::index", "aten::index_select")
_MAX_REREAD = 2**22  # bytes of a storage that are read again after a write to part of it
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


class CodePlace(NamedTuple):
    code: CodeType
    instruction: int
    line: int


class Seen(NamedTuple):
    """One operator's part in a trail."""

    place: CodePlace | None
    operator: str
    role: Literal["made", "changed", "written", "carried"]
    dtype: torch.dtype
    run: int | None
    module: Any = None
    before: "Extent | None" = None  # of the values that it changed
    result: Any = None  # a copy, where it is the first to hold a NaN or inf
    node: str | None = None  # likewise, the autograd node that ran it. The place and operator are then the forward's


@dataclass
class Root:
    """Data that the tracer did not see being made."""

    variables: list[str] = field(default_factory=list)  # that held it when the cell began, the most direct first
    exact: bool = True  # they held this very value
    seen_made: bool = False  # it is a batch's field that the tracer saw a dataset's own code make
    in_batch: bool = False


class Trail(NamedTuple):
    steps: tuple[Seen, ...] = ()
    root: Root | None = None
    changed: bool = False  # since the root
    first_non_finite: Seen | None = None
    operators: tuple[str, ...] = ()
    from_non_finite: bool = False  # these are integers that were computed from a NaN or inf

    def then(self, seen: Seen) -> "Trail":
        """Adds an operator. One step stands for each line: its last operator that did more than carry the value."""
        steps, carried = self.steps, seen.role == "carried"
        last = steps[-1].place if steps else None
        if last and seen.place and (last.code, last.line) == (seen.place.code, seen.place.line):
            earlier = steps[-1]
            before = earlier.before if earlier.role in ("made", "changed") else seen.before
            steps = steps if carried else (*steps[:-1], seen._replace(before=before))
        elif seen.place:
            steps = (*steps, seen) if len(steps) < _MAX_STEPS else (*steps[:4], *steps[5:], seen)
        operators = (*self.operators[-_MAX_OPERATORS + 1 :], seen.operator)
        return self._replace(steps=steps, changed=self.changed or seen.role == "changed", operators=operators)


class Extent(NamedTuple):
    low: float = 0
    high: float = 0  # both are NaN if any value is

    @property
    def has_nan(self) -> bool:
        return self.high != self.high

    @property
    def finite(self) -> bool:
        return -math.inf < self.low and self.high < math.inf


@dataclass(slots=True)
class StorageHistory:
    extent: Extent
    low: Trail
    high: Trail
    non_finite: Trail
    written: int = 0  # the number of the last operator that wrote to the storage in place


def extent_of(tensor: Tensor) -> Extent:
    """Returns a tensor's lowest and highest value."""
    if tensor.dtype == torch.bool or not tensor.numel() or is_stand_in(tensor):
        return Extent(0, int(tensor.dtype == torch.bool))
    try:
        low, high = torch.aminmax(tensor.detach())
        return Extent(low.item(), high.item())
    except (RuntimeError, TypeError):  # complex numbers, 8-bit floats and the like
        return Extent()


def is_traceable(value: Any) -> bool:
    """Says whether this is a tensor with a storage of its own that can keep a history."""
    kind = type(value)
    if not issubclass(kind, Tensor) or kind.__torch_dispatch__ is not torch_internals.no_torch_dispatch:
        return False
    return bool(value.is_cpu and not value.is_nested and torch_internals.has_storage(value))


def history_of(tensor: Tensor) -> StorageHistory:
    """Returns the history of a tensor's storage. If no operator has written it, the trails start at its root."""
    storage: Any = tensor.untyped_storage()
    if (history := getattr(storage, "_cudadoc_history", None)) is None:
        trail = Trail(root=root_of(tensor))
        history = StorageHistory(extent_of(tensor), trail, trail, trail)
        if _is_whole(tensor):
            storage._cudadoc_history = history
    return history


def _set_history(tensor: Tensor, history: StorageHistory) -> None:
    tensor.untyped_storage()._cudadoc_history = history  # type: ignore[attr-defined]


def root_of(tensor: Tensor) -> Root:
    root: Root = vars(tensor.untyped_storage()).setdefault("_cudadoc_root", Root())
    return root


def _is_whole(tensor: Tensor) -> bool:
    return tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()


class Operator(NamedTuple):
    name: str  # "aten::add_"
    is_view: bool
    writes: tuple[tuple[int, str], ...]  # the position and name of each argument that it changes
    carried: tuple[int, ...]
    derives: bool  # each result follows from the corresponding part of its largest input
    uninitialised: bool
    is_random: bool = False


@functools.cache
def _operator_of(overload: Any) -> Operator:
    schema = torch_internals.schema_of(overload)
    stem = schema.name.partition("::")[2].removesuffix("_")
    writes = [(n, each.name) for n, each in enumerate(schema.arguments) if each.alias_info and each.alias_info.is_write]
    reshapes = torch.Tag.inplace_view in overload.tags or stem in ("_unsafe_view", "set", "resize")
    is_view = (overload.is_view or reshapes) and stem != "lift_fresh"
    carried = (0,) if _RESAMPLES.match(stem) else _CARRIED.get(stem, ())
    derives = torch.Tag.pointwise in overload.tags or bool(_DERIVES.match(stem)) or stem.startswith("_foreach_")
    is_random = torch.Tag.nondeterministic_seeded in overload.tags
    return Operator(schema.name, is_view, tuple(writes), carried, derives, "empty" in stem, is_random)


class OperatorInput(NamedTuple):
    position: int
    size: int
    history: StorageHistory


class OperatorTracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.count = 0  # of the operators so far
        self.stopped = False
        self.nodes: dict[int, tuple[CodePlace, int]] = {}  # an autograd node's number -> its line, and `count` then
        self.cuts: dict[str, tuple[Any, Any]] = {}  # a variable -> the last operator that picked from it, and how
        self.on_operator: Callable[[Operator, list[Tensor], list[Tensor]], None] | None = None  # gets inputs, results
        self._runs: collections.Counter[CodePlace] = collections.Counter()

    def trace(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        run = getattr(func, "_op", func)  # going round the Python wrapper keeps it out of the reported frames
        if self.stopped or not isinstance(func, torch_internals.OpOverload):
            return run(*args, **kwargs)
        operator = _operator_of(func)
        self.count += 1
        with torch_internals.DisableTorchFunction():
            frame, runs = self._caller()
            self._note_node(frame)
            if operator.name in _CUTTING and is_traceable(args[0]) and _is_whole(args[0]):
                self.cuts |= dict.fromkeys(root_of(args[0]).variables[:1], (run, args[1:]))
            only_reads = operator.is_view or operator.name == "aten::_local_scalar_dense"
            changed = () if only_reads else operator.writes
            written = [args[n] if n < len(args) else kwargs.get(name) for n, name in changed]
            inputs = self._inputs(operator, args, kwargs) if written else None
            before = {id(tensor): history_of(tensor) for tensor in _tensors(written)}
            result = run(*args, **kwargs)
            for number, tensor in enumerate(results := [] if only_reads else _tensors(written or result)):
                if inputs is None or operator.name.startswith("aten::_foreach_"):
                    inputs = self._inputs(operator, args, kwargs, number)
                history = _history_after(operator, frame, runs, tensor, inputs, args)
                self._keep_culprit(history, tensor)
                if earlier := before.get(id(tensor)):
                    history = history if _is_whole(tensor) else _merged(earlier, history, tensor)
                    history.written = self.count
                _set_history(tensor, history)
            if self.on_operator:
                self.on_operator(operator, _tensors([args, *kwargs.values()]), results)
            return result

    def _keep_culprit(self, history: StorageHistory, result: Tensor) -> None:
        """Adds the result, and in backward the forward call, if the running operator made the first NaN or inf."""
        trail, node = history.non_finite, torch_internals.current_autograd_node()
        if (first := trail.first_non_finite) is None or first.result is not None:
            return
        first = first._replace(result=result.detach().clone())
        forward = node and not torch.is_grad_enabled() and self.nodes.get(torch_internals.sequence_number_of(node))
        if forward:  # with gradients enabled, a checkpoint is running its forward again
            name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", node.name().rpartition(":")[2].partition("Backward")[0]).lower()
            first = first._replace(place=forward[0], operator=f"aten::{name}", node=node.name(), run=None)
        history.non_finite = trail._replace(first_non_finite=first, steps=(first,) if forward else trail.steps)

    def _caller(self) -> tuple[FrameType | None, int | None]:
        """Returns the user's frame, and how often it had already made the call that it is in."""
        called, libraries = sys._getframe(1), frames.library_files
        while (frame := called.f_back) is not None:
            if frame.f_code.co_filename not in libraries and frames.is_users(frame):
                break
            called = frame
        if frame is None or called.f_code.co_flags & inspect.CO_GENERATOR:  # one frame then serves many calls
            return frame, None
        place = CodePlace(frame.f_code, frame.f_lasti, frame.f_lineno)
        if called.f_trace_lines:  # marks the frame as counted, without keeping it and its tensors alive
            called.f_trace_lines = False
            self._runs[place] += 1
        return frame, self._runs[place] - 1

    def _inputs(self, operator: Operator, args: Any, kwargs: Any, number: int = 0) -> list[OperatorInput]:
        if operator.name == "aten::lift_fresh" or operator.uninitialised:
            return []
        if operator.name.startswith("aten::_foreach_"):
            args = [each[number] if type(each) is list and number < len(each) else each for each in args]
        values = [*args, *(value for name, value in kwargs.items() if name != "out")]
        if operator.name in ("aten::copy_", "aten::fill_", "aten::zero_") or operator.name.endswith("_like"):
            values[0] = None
        found = [(n, each) for n, value in enumerate(values) for each in _tensors(value)]
        return [OperatorInput(n, 0 if it.dtype == torch.bool else it.numel(), history_of(it)) for n, it in found]

    def _note_node(self, frame: FrameType | None) -> None:
        """Notes the line of the newest autograd node, which is numbered just before its first operator runs."""
        number = torch_internals.autograd_sequence_number() - 1
        if frame is not None and number not in self.nodes:
            if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] != ("self",):  # a custom Function's
                frame = frames.user_frame(frame.f_back) or frame
            self.nodes[number] = CodePlace(frame.f_code, frame.f_lasti, frame.f_lineno), self.count
            self.nodes.pop(number - _MAX_NODES, None)


# Set here, since a method of this name in the class body would be wrapped by code that imports all of Dynamo.
OperatorTracer.__torch_dispatch__ = OperatorTracer.trace  # type: ignore[method-assign, assignment]


def _history_after(
    operator: Operator, frame: FrameType | None, run: int | None, tensor: Tensor, inputs: list[OperatorInput], args: Any
) -> StorageHistory:
    """Returns the history of the values that an operator has just put into `tensor`."""
    role: Literal["written", "made"] = "written" if operator.writes else "made"
    if rounded := getattr(precision.rounding, "product", None):  # on the GPU, the product itself does the rounding
        operator = Operator(f"aten::{rounded}", False, (), (), False, False)
    place = None if frame is None else CodePlace(frame.f_code, frame.f_lasti, frame.f_lineno)
    extent = Extent() if operator.uninitialised else extent_of(tensor)
    seen = Seen(place, operator.name, role, tensor.dtype, run, _running_module(frame if extent.finite else None))
    has_non_finite_scalar = not extent.finite and any(type(each) is float and not math.isfinite(each) for each in args)
    return _result_history(operator, seen, inputs, extent, has_non_finite_scalar)


def _result_history(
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
    """Returns the trail of a result's NaN or inf, given the inputs that held one already."""
    if not non_finite:
        return Trail(first_non_finite=seen).then(seen)
    source = max(non_finite, key=lambda each: (each.non_finite.first_non_finite is not None, _has_nan_or_posinf(each)))
    trail = source.non_finite
    # A mask's -inf may have become NaN, or the loss of a class that it rules out.
    is_mask = trail.first_non_finite is None and not _has_nan_or_posinf(source)
    if is_mask and (extent.has_nan or "loss" in seen.operator):
        return trail._replace(first_non_finite=seen).then(seen._replace(role="changed"))
    return trail.then(seen._replace(role="carried"))


def _has_nan_or_posinf(history: StorageHistory) -> bool:
    """Says whether it holds NaN or +inf. Unlike -inf in a mask, nobody writes those on purpose."""
    return not history.extent.high < math.inf


def _merged(before: StorageHistory, part: StorageHistory, view: Tensor) -> StorageHistory:
    """Returns a storage's history after a write to part of it."""
    storage = view.untyped_storage()
    if storage.nbytes() <= _MAX_REREAD:
        extent = extent_of(view.new_empty(0).set_(storage))
    elif part.extent.has_nan:
        extent = part.extent
    else:
        extent = Extent(min(before.extent.low, part.extent.low), max(before.extent.high, part.extent.high))
    low = part.low if part.extent.low <= extent.low else before.low
    high = part.high if part.extent.high >= extent.high else before.high
    return StorageHistory(extent, low, high, before.non_finite if part.extent.finite else part.non_finite)


def mark_as_batch(batch: Any) -> None:
    """Roots the trails of each tensor in a batch that a loader has just handed out."""
    with torch_internals.DisableTorchFunction(), torch_internals.DisableTorchDispatch():
        for tensor in filter(is_traceable, (leaf for _, leaf in leaves(batch))):
            old = history_of(tensor)
            low, high, non_finite = map(_from_batch, (old.low, old.high, old.non_finite))
            _set_history(tensor, StorageHistory(old.extent, low, high, non_finite))


def _from_batch(trail: Trail) -> Trail:
    """Roots a trail in a batch. The dataset's steps stay, and the collation, which is on the loop's line, goes."""
    old = trail.root or Root()
    steps = trail.steps[:-1] if trail.steps and trail.steps[-1].operator in _COLLATING else trail.steps
    seen_made = trail.root is None and bool(steps)
    root = Root(old.variables, old.exact and not trail.changed, seen_made, in_batch=True)
    return trail._replace(steps=tuple(seen._replace(before=None) for seen in steps), root=root, changed=False)


def _tensors(value: Any) -> list[Tensor]:
    if type(value) in (list, tuple):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value] if is_traceable(value) else []


def _running_module(last: FrameType | None) -> torch.nn.Module | None:
    """Returns the innermost module whose `forward` is running, looking no further out than the `last` frame."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "forward" and isinstance(module := frame.f_locals.get("self"), torch.nn.Module):
            return module
        frame = None if frame is last else frame.f_back
    return None
