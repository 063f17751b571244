"""Recognises earlier stages of a field, such as the image that a mask was made from, by their values."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...report.origin import Link
from ...support import faults, torch_internals
from .fields import fields
from .link import Argument, windowed

_SAME_KIND = 0.5  # the share of their distinct values that two stages of one field have in common
_FEW_VALUES = 32  # a crop of a mask with no more than these may have lost most of them
_NAN = 3.1e30  # stands for NaN, which equals nothing


class Likeness:
    def __init__(self, argument: Argument, field: Tensor, link: Link, sample: Any = None) -> None:
        """Nothing is like a field that is only too long."""
        self.is_spatial = field.squeeze().dim() > 1  # as a mask is, and a list of labels is not
        bad = argument.bad_in(field, link, sample)
        stages = [] if link.test == "length" else [(field, bad)]
        if (link.scale, link.offset) != (1, 0):
            converted = argument.converted(field, link)
            stages = [(field, windowed(field, link)[torch.isin(converted, bad)])]
            if not link.offset:  # a loop that scales a field up undoes `ToTensor`, so the file has the loop's values
                stages.append((converted, bad))
        self._stages = [(values.numel(), _distinct(values), _distinct(wrong)) for values, wrong in stages]

    def of(self, value: Any) -> float:
        """From 0, for no stage of the field, to 1."""
        return max(self.by_path(value).values(), default=0)

    def by_path(self, value: Any) -> dict[str, float]:
        with faults.may_fail("looking into a value"), torch_internals.DisableTorchFunction():
            parts = fields(value) if self._stages else {}
            return {path: score for path, part in parts.items() if (score := self._of_tensor(part))}
        return {}

    def has_bad_value(self, numbers: Tensor) -> bool:
        return any(bool(torch.isin(bad, _distinct(numbers)).any()) for _, _, bad in self._stages)

    def _of_tensor(self, tensor: Tensor) -> float:
        own, best = _distinct(tensor), 0.0
        for size, values, bad in self._stages:
            if torch.isin(bad, own).any() and (size > 1 or tensor.numel() == 1):
                shared = int(torch.isin(own, values).sum())
                score = shared / (len(own) + len(values) - shared)
                is_part = shared == len(own) or (shared == len(values) and len(own) <= _FEW_VALUES)
                best = max(best, score if is_part or score >= _SAME_KIND else 0)
        return best


def _distinct(values: Tensor) -> Tensor:
    if values.dtype == torch.uint8:  # counting is much quicker than sorting, for a photograph
        return values.reshape(-1).bincount().nonzero()[:, 0].float()
    distinct: Tensor = values.float().nan_to_num(nan=_NAN).unique()
    return distinct
