"""Losses that index by their target, or take probabilities."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .check import Check, Rule, family, is_captured, is_integer, is_real

_MAX_MASKED = 2**19  # blanking the unread part of a larger target would take too much GPU memory


def _labels(scores: Tensor, target: Tensor, dim: int, ignore: int | None = None) -> list[Check]:
    shape = scores.shape
    if not shape or not is_integer(target):
        return []
    return [Check(target, scores, "label", "target", "input", 0, shape[dim] - 1, dim % len(shape), ignore)]


def nll_loss(
    scores: Tensor, target: Tensor, weight: Any, reduction: int, ignore: int, *_: Any, **__: Any
) -> list[Check]:
    shape = scores.shape
    if len(shape) < 2:
        return _labels(scores, target, 0, ignore) if target.numel() == 1 else []
    return _labels(scores, target, 1, ignore) if target.shape == shape[:1] + shape[2:] else []


def nll_loss_backward(grad: Tensor, *arguments: Any, **_: Any) -> list[Check]:
    return nll_loss(*arguments)


def binary_cross_entropy(probabilities: Tensor, target: Tensor, *_: Any, **__: Any) -> list[Check]:
    if not is_real(probabilities) or target.dtype != probabilities.dtype:
        return []
    return [
        Check(probabilities, target, "probability", "input", "target", 0, 1),
        Check(target, probabilities, "probability", "target", "input", 0, 1),
    ]


def multi_margin_loss(scores: Tensor, target: Tensor, *_: Any, **__: Any) -> list[Check]:
    return _labels(scores, target, -1)


def multi_margin_loss_backward(grad: Tensor, scores: Tensor, target: Tensor, *_: Any, **__: Any) -> list[Check]:
    return _labels(scores, target, -1)


def multilabel_margin_loss(scores: Tensor, target: Tensor, *_: Any, **__: Any) -> list[Check]:
    if not is_integer(target) or target.shape != scores.shape or target.numel() > _MAX_MASKED or is_captured(target):
        return []
    unread = (target < 0).cumsum(-1) > 0  # a row ends at its first negative entry
    return _labels(scores, target.masked_fill(unread, -1), -1, ignore=-1)


def ctc_loss(
    log_probs: Tensor, targets: Tensor, _: Any, lengths: Tensor | Sequence[int], *__: Any, **___: Any
) -> list[Check]:
    if not is_integer(targets) or targets.numel() > _MAX_MASKED or is_captured(log_probs):
        return []
    used = torch.as_tensor(lengths, device=lengths.device if isinstance(lengths, Tensor) else "cpu")
    used = used.view(-1, 1) if targets.dim() == 2 else used.sum()
    padding = torch.arange(targets.shape[-1], device=used.device) >= used
    padding = padding.to(targets.device, non_blocking=targets.is_cuda)
    return _labels(log_probs, targets.masked_fill(padding, 0), -1)


RULES: dict[str, Rule] = {
    **family(Rule("nll_loss", nll_loss), "nll_loss_forward", "nll_loss2d_forward"),
    **family(Rule("nll_loss", nll_loss_backward), "nll_loss_backward", "nll_loss2d_backward"),
    "binary_cross_entropy": Rule("binary_cross_entropy", binary_cross_entropy),
    "multi_margin_loss": Rule("multi_margin_loss", multi_margin_loss),
    "multi_margin_loss_backward": Rule("multi_margin_loss", multi_margin_loss_backward),
    "multilabel_margin_loss_forward": Rule("multilabel_margin_loss", multilabel_margin_loss, unchecked=True),
    **family(Rule("ctc_loss", ctc_loss, unchecked=True), "_ctc_loss", "_cudnn_ctc_loss"),
}
