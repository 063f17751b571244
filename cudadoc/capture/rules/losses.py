"""Losses that index by their target, or take probabilities."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .check import Bounds, Check, Rule, bounded, family, is_captured, is_integer, is_real

_MAX_MASKED = 2**19  # blanking the unread part of a larger target would take too much GPU memory
_FORWARD = Bounds("label", index_at=1, table_at=0, dim=-1)
_BACKWARD = Bounds("label", index_at=2, table_at=1, dim=-1)


def _labels(scores: Tensor, target: Tensor, ignore: int | None = None) -> list[Check]:
    shape = scores.shape
    if not shape or not is_integer(target):
        return []
    return [Check(target, scores, "label", "target", "input", 0, shape[-1] - 1, len(shape) - 1, ignore)]


def _fits(scores: Tensor, target: Tensor, *_: Any) -> bool:
    """Says whether the shapes of a loss's arguments agree. If not, the host refuses the call."""
    shape = scores.shape
    return target.numel() == len(shape) == 1 if len(shape) < 2 else target.shape == shape[:1] + shape[2:]


def _fits_in_backward(grad: Tensor, scores: Tensor, target: Tensor, *_: Any) -> bool:
    return _fits(scores, target)


def binary_cross_entropy(probabilities: Tensor, target: Tensor, *_: Any, **__: Any) -> list[Check]:
    if not is_real(probabilities) or target.dtype != probabilities.dtype:
        return []
    return [
        Check(probabilities, target, "probability", "input", "target", 0, 1),
        Check(target, probabilities, "probability", "target", "input", 0, 1),
    ]


def multilabel_margin_loss(scores: Tensor, target: Tensor, *_: Any, **__: Any) -> list[Check]:
    if not is_integer(target) or target.shape != scores.shape or target.numel() > _MAX_MASKED or is_captured(target):
        return []
    unread = (target < 0).cumsum(-1) > 0  # a row ends at its first negative entry
    return _labels(scores, target.masked_fill(unread, -1), ignore=-1)


def ctc_loss(
    log_probs: Tensor, targets: Tensor, _: Any, lengths: Tensor | Sequence[int], *__: Any, **___: Any
) -> list[Check]:
    if not is_integer(targets) or targets.numel() > _MAX_MASKED or is_captured(log_probs):
        return []
    used = torch.as_tensor(lengths, device=lengths.device if isinstance(lengths, Tensor) else "cpu")
    used = used.view(-1, 1) if targets.dim() == 2 else used.sum()
    padding = torch.arange(targets.shape[-1], device=used.device) >= used
    padding = padding.to(targets.device, non_blocking=targets.is_cuda)
    return _labels(log_probs, targets.masked_fill(padding, 0))


RULES: dict[str, Rule] = {
    "nll_loss_forward": bounded("nll_loss", _FORWARD._replace(ignore_at=4), _fits),
    "nll_loss2d_forward": bounded("nll_loss", _FORWARD._replace(dim=1, ignore_at=4), _fits),
    "nll_loss_backward": bounded("nll_loss", _BACKWARD._replace(ignore_at=5), _fits_in_backward),
    "nll_loss2d_backward": bounded("nll_loss", _BACKWARD._replace(dim=1, ignore_at=5), _fits_in_backward),
    "binary_cross_entropy": Rule("binary_cross_entropy", binary_cross_entropy),
    "multi_margin_loss": bounded("multi_margin_loss", _FORWARD),
    "multi_margin_loss_backward": bounded("multi_margin_loss", _BACKWARD, unchecked=True),
    "multilabel_margin_loss_forward": Rule("multilabel_margin_loss", multilabel_margin_loss, unchecked=True),
    **family(Rule("ctc_loss", ctc_loss, unchecked=True), "_ctc_loss", "_cudnn_ctc_loss"),
}
