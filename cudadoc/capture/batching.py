"""States a call under `vmap` as the user made it.

A batching rule makes other calls of it, on other values: it offsets ids into one flattened table, for example, and
turns a loss into a gather. Those calls decide whether the GPU fails, but a report is about the user's.
"""

from typing import Any

from torch import Tensor
from torch.fx.node import map_aggregate

from ..support import torch_internals
from .evidence.violation import first_violation
from .intercept import current_batched_call
from .rules.check import MEASURED_KINDS, TOTAL_KINDS, Check, Rule


def as_written(operator: str, rule: Rule, checks: list[Check]) -> tuple[str, Rule, list[Check]]:
    """Returns the user's call behind the running one, with the values of all examples and the limit of one."""
    if (call := current_batched_call()) is None:
        return operator, rule, checks
    batches: dict[int, tuple[Tensor, list[int]]] = {}  # by the id of their first example
    args, kwargs = map_aggregate((call.args, call.kwargs), lambda each: _first_example(each, batches))
    if all(_is_readable(batch) for batch, _ in batches.values()):
        own = call.rule.checks(*args, **kwargs)
        # A total holds for each example, and vmap makes such calls one example at a time.
        if own and all(id(check.argument) in batches and check.kind not in TOTAL_KINDS for check in own):
            return call.operator.name(), call.rule, [_for_all_examples(check, batches) for check in own]
    return operator, rule, checks


def violation_as_written(operator: str, rule: Rule, bad: Check) -> tuple[str, Rule, Check]:
    """Returns what is wrong with the user's call, given a check that the running call has broken."""
    written, own_rule, checks = as_written(operator, rule, [bad])
    own = bad if checks[0] is bad else first_violation(checks)
    return (operator, rule, bad) if own is None else (written, own_rule, own)


def unwrapped(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """Returns the whole batch behind a tensor, and which of its dimensions are an example's."""
    functorch, dims = torch_internals.functorch, list(range(tensor.dim()))
    while functorch.is_functorch_wrapped_tensor(tensor):
        if functorch.is_batchedtensor(tensor):
            dims = [dim + (dim >= functorch.maybe_get_bdim(tensor)) for dim in dims]
        tensor = functorch.get_unwrapped(tensor)
    return tensor, dims


def _first_example(value: Any, batches: dict[int, tuple[Tensor, list[int]]]) -> Any:
    """Replaces a tensor with the first example of its batch, and notes that batch in `batches`."""
    if not isinstance(value, Tensor):
        return value
    value, dims = unwrapped(value)
    example = value
    if _is_readable(value):
        value = value.detach()
        example = value.as_strided([value.shape[dim] for dim in dims], [value.stride(dim) for dim in dims])
    batches[id(example)] = value, dims
    return example


def _is_readable(tensor: Tensor) -> bool:
    is_subclass = torch_internals.dispatch_keys_of(tensor).has(torch_internals.DispatchKey.Python)
    return not is_subclass and tensor.numel() > 0


def _for_all_examples(check: Check, batches: dict[int, tuple[Tensor, list[int]]]) -> Check:
    batch, dims = batches[id(check.argument)]
    return check._replace(tensor=batch.movedim(dims[-1], -1) if check.kind in MEASURED_KINDS else batch, made_from=None)
