"""Finds out whether PyTorch would refuse a call on the host, as for mixed devices or a wrong shape.

Such a call never reaches the GPU, whatever its values, so the user should get PyTorch's own error.
"""

from typing import Any

import torch
from torch import Tensor

from ..support import faults, torch_internals
from .evidence.verdict import compact
from .intercept import InterceptedCall, device_type_of
from .rules.check import INDEX_KINDS, Check

_WEIGHTS = ("weight", "row_total", "row_sum")


def refusal(call: InterceptedCall, checks: list[Check]) -> Exception | None:
    """Makes the call with valid values, copies of what it writes to, and a generator of its own. Returns its error."""
    if any(check.kind in INDEX_KINDS and check.high is not None and check.high < 0 for check in checks):
        return None  # no index is valid in an empty dimension
    try:
        args, kwargs = _harmless_arguments(call, checks)
        try:
            call.proceed(call.keyset, *args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception as refused:
            return refused.with_traceback(None)
    except torch.OutOfMemoryError as error:
        faults.note("rehearsing a bad call", error)
    return None


def _harmless_arguments(call: InterceptedCall, checks: list[Check]) -> tuple[list[Any], dict[str, Any]]:
    schema = torch_internals.schema_of(call.operator).arguments
    given = {argument.name: value for argument, value in zip(schema, call.args, strict=False)} | call.kwargs
    valid = {id(check.argument): _valid_values(check) for check in checks}
    written = (given[argument.name] for argument in schema if argument.alias_info and argument.alias_info.is_write)
    copies = {_storage_of(tensor): tensor.untyped_storage().clone() for tensor in written}
    harmless = {name: _harmless(value, valid, copies) for name, value in given.items()}
    if any(argument.name == "generator" for argument in schema):
        generator = given.get("generator")
        harmless["generator"] = torch.Generator(generator.device if generator else device_type_of(call.keyset))
    return [harmless.pop(argument.name) for argument in schema[: len(call.args)]], harmless


def _harmless(value: Any, valid: dict[int, Tensor], copies: dict[int, torch.UntypedStorage]) -> Any:
    """Swaps in valid values and copies. Tensors that share memory share its copy, as PyTorch refuses many overlaps."""
    if isinstance(value, (list, tuple)):
        return [_harmless(item, valid, copies) for item in value]
    if not isinstance(value, Tensor):
        return value
    if (copy := copies.get(_storage_of(value))) is None:
        return valid.get(id(value), value)
    moved = value.new_empty(0).set_(copy, value.storage_offset(), value.shape, value.stride())
    if id(value) in valid:
        compact(moved).copy_(compact(valid[id(value)]))
    return moved


def _storage_of(tensor: Tensor) -> int:
    return int(torch_internals.storage_identity(tensor.untyped_storage()))


def _valid_values(check: Check) -> Tensor:
    """Returns a tensor like the checked argument that keeps the rule."""
    argument = check.argument
    if check.kind == "total":
        values = argument.new_zeros(argument.shape)
        values.view(-1)[0] = check.low or 0
        return values
    value = 1 / argument.shape[-1] if check.kind in _WEIGHTS else int(check.kind == "assertion")
    return torch.full_like(compact(argument), value).expand(argument.shape)
