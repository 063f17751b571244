"""Where the GPU is more lenient than a rule, which follows PyTorch's documented ranges.

Protection stops only what would kill the GPU, so it asks here about a call that has broken its rule.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .check import Check, Rule

_NORMAL_ASSERTS = torch.__version__ >= "2.14"  # earlier versions check on the host
_INCLUDE_LAST_OFFSET_AT = 7
_FUSED = (9, 10)  # the major compute capabilities that have a fused grouped matmul


def as_enforced(
    operator: str, checks: list[Check], arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> list[Check]:
    """Returns the checks, loosened to what the GPU's kernel needs, given the operator's arguments."""
    if operator.startswith("aten::normal") and not _NORMAL_ASSERTS:
        return []
    if operator.startswith("aten::_embedding_bag"):
        return _embedding_bag(checks, arguments)
    if operator == "aten::one_hot" and checks[0].high is None and checks[0].tensor.max() < -1:
        return []  # the host finds a negative number of classes
    if torch.are_deterministic_algorithms_enabled() and _goes_through_index_put(operator, arguments, keywords):
        return [check._replace(low=-1 - check.high) for check in checks if check.high is not None]
    return checks


def asserts(operator: str, rule: Rule, check: Check) -> bool:
    """Says whether breaking this check ends in an assert. If not, the GPU reads or writes out of bounds."""
    if operator.startswith("aten::embedding_renorm"):  # if it does not, the lookup that follows it does
        return True
    if operator.startswith("aten::segment_reduce"):  # it looks for negative lengths alone
        return check.kind in ("step", "nonnegative")
    if operator.startswith("aten::_grouped_mm") and check.other is not None and check.other.is_cuda:
        # Only the fused kernel asserts. Elsewhere the host slices the input by the offsets, and a slice never fails.
        return check.other.dtype == torch.bfloat16 and torch.cuda.get_device_capability(check.other.device)[0] in _FUSED
    return not rule.unchecked


def _goes_through_index_put(operator: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    """Says whether the operator hands over to index_put_ in deterministic mode, where a negative index is valid."""
    if operator.startswith("aten::scatter_reduce"):  # to leave the input out, it first scatters a number
        return arguments[4] in ("sum", "mean") and keywords.get("include_self", True)
    if operator.startswith("aten::scatter"):
        return isinstance(arguments[3], torch.Tensor) and keywords.get("reduce", "add") == "add"
    return operator.startswith(("aten::index_add", "aten::index_copy"))


def _embedding_bag(checks: list[Check], arguments: Sequence[Any]) -> list[Check]:
    """Replaces the offsets that the kernel ignores: it starts the first bag at 0, and ends the last with the input."""
    *lookup, within_input, never_decreasing = checks
    includes_last = len(arguments) > _INCLUDE_LAST_OFFSET_AT and arguments[_INCLUDE_LAST_OFFSET_AT]
    offsets = within_input.tensor.clone()
    offsets[:1] = 0
    if includes_last:
        offsets[-1:] = within_input.high or 0
    return [*lookup, within_input._replace(tensor=offsets), never_decreasing._replace(tensor=offsets)]
