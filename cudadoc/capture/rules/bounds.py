"""The commonest rules, as plain data: which argument indexes which dimension of which other argument.

Python's checks are made from this data, and the pass over compiled graphs and the C++ check read it too. A call
whose indices all lie within its `Bounds` is fine. One with an index outside them may be fine all the same, as when
no kernel would read it: only `Rule.checks` knows that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .check import Bounds, Check, Rule, is_integer

_NAMES = {"index": ("index", "input"), "token": ("input", "weight"), "label": ("target", "input")}

EMBEDDING = Bounds("token", index_at=1, table_at=0, dim=0)
ALONG_DIM = Bounds("index", index_at=2, table_at=0, dim_at=1)
ALONG_DIM_WRAPPING = Bounds("index", index_at=2, table_at=0, dim_at=1, wraps=True)
SUBSCRIPT = Bounds("index", index_at=1, table_at=0, wraps=True, one_per_dim=True)
NLL_LOSS = Bounds("label", index_at=1, table_at=0, dim=-1, ignore_at=4)
NLL_LOSS_BACKWARD = Bounds("label", index_at=2, table_at=1, dim=-1, ignore_at=5)
NLL_LOSS_2D = NLL_LOSS._replace(dim=1)
NLL_LOSS_2D_BACKWARD = NLL_LOSS_BACKWARD._replace(dim=1)
MULTI_MARGIN_LOSS = Bounds("label", index_at=1, table_at=0, dim=-1)
MULTI_MARGIN_LOSS_BACKWARD = Bounds("label", index_at=2, table_at=1, dim=-1)


def checks_within(bounds: Bounds, is_read: Callable[..., object] | None = None) -> Callable[..., list[Check]]:
    """`is_read` takes the operator's positional arguments, and says whether a kernel would read the indices."""
    kind, index_at, table_at, fixed_dim, dim_at, wraps, ignore_at, _ = bounds
    name, table_name = _NAMES[kind]

    def checks(*arguments: Any, **_: Any) -> list[Check]:
        index, table = arguments[index_at], arguments[table_at]
        dim = fixed_dim if dim_at is None else arguments[dim_at]
        shape = table.shape
        rank = len(shape)
        if not is_integer(index) or not -(rank or 1) <= dim < (rank or 1) or (is_read and not is_read(*arguments)):
            return []
        size, axis = (shape[dim], dim % rank) if rank else (1, None)
        ignore = None if ignore_at is None else arguments[ignore_at]
        return [Check(index, table, kind, name, table_name, -size if wraps else 0, size - 1, axis, ignore)]

    return checks


def bounded(call: str, bounds: Bounds, is_read: Callable[..., object] | None = None, unchecked: bool = False) -> Rule:
    return Rule(call, checks_within(bounds, is_read), unchecked, bounds)
