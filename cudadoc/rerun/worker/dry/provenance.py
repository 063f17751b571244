"""Knows of each tensor whether its values are those of a batch's field, or were computed."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from ....capture.rules.check import is_integer
from ....explain.samples.fields import fields, leaves
from ....support import torch_internals
from ..tracing.tracer import Operator, is_traceable
from .first_steps import MetLoader

# These hand every value on, or shift or scale all alike. One that picks or overwrites values may leave a bad one out.
_MOVING = "_to_copy add cat clone constant_pad_nd copy flip index_select repeat stack sub"
_MOVES = frozenset(_MOVING.split())
_SCALES = ("div", "mul", "rsub")


class Field(NamedTuple):
    batch: "Batch"
    path: str
    is_scaled: bool = False


class Batch:
    def __init__(self, loader: MetLoader, batch: Any) -> None:
        self.loader = loader
        self.fields = {path: tensor.clone() for path, tensor in fields(batch).items()}  # the loop may change its own


# The sources other than fields. Counted are `arange`, `zeros` and buffers. A later one outranks an earlier.
Other = Literal["counted", "stored", "from Python", "computed"]


class Provenance:
    def __init__(self, models: Iterable[Any]) -> None:
        with torch_internals.DisableTorchFunction():  # or one that stands for the GPU's is not on the CPU
            for buffer in (each for model in models for each in model.buffers(recurse=False) if is_traceable(each)):
                vars(buffer.untyped_storage())["_cudadoc_source"] = "counted"
        self.latest: Batch | None = None  # the batch that was last used, or handed out

    def note_batch(self, loader: MetLoader, batch: Any) -> None:
        with torch_internals.DisableTorchFunction(), torch_internals.DisableTorchDispatch():
            self.latest = Batch(loader, batch)
            for path, leaf in leaves(batch):
                if is_traceable(leaf):
                    vars(leaf.untyped_storage())["_cudadoc_source"] = Field(self.latest, path)

    def note_operator(self, operator: Operator, inputs: list[Tensor], results: list[Tensor]) -> None:
        for tensor in inputs:
            vars(tensor.untyped_storage())["_cudadoc_is_used"] = True
        source = self._joined(operator, inputs) if results else None
        for tensor in results:
            vars(tensor.untyped_storage())["_cudadoc_source"] = source

    def _joined(self, operator: Operator, inputs: list[Tensor]) -> Field | Other:
        name = operator.name.partition("::")[2].removesuffix("_")
        sources = [] if name.endswith("_like") or name.startswith("new_") else list(map(source_of, inputs))
        if name == "lift_fresh":
            return "from Python"
        if operator.is_random:
            return "computed"
        if not (found := {each for each in sources if isinstance(each, Field)}):
            return max(sources, key=get_args(Other).index, default="counted")
        self.latest = (field := found.pop()).batch
        if found or "computed" in sources:
            return "computed"
        return field if name in _MOVES else field._replace(is_scaled=True) if name in _SCALES else "computed"


def source_of(tensor: Tensor) -> Field | Other:
    if not is_traceable(tensor) or isinstance(tensor, torch.nn.Parameter):
        return "computed"
    source: Field | Other = vars(tensor.untyped_storage()).get("_cudadoc_source", "stored")
    return source


def is_unused_index(value: Any) -> bool:
    """Says whether a value is a tensor of labels or ids that no operator has read."""
    with torch_internals.DisableTorchFunction():
        is_index = is_traceable(value) and is_integer(value) and value.dim() > 0
    return is_index and "_cudadoc_is_used" not in vars(value.untyped_storage())
