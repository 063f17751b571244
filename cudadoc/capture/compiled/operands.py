"""Values that are worked out each time that a graph runs, from its inputs. They keep nothing of the graph itself."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate


class NotKnownAhead(Exception):
    """A value cannot be worked out from the graph's inputs."""


class GraphRun(NamedTuple):
    inputs: Sequence[Any]
    results: dict[str, Any]  # by the name of the node


@dataclass(frozen=True)
class GraphInput:
    position: int
    dim: int | None = None  # if given, the input's size in this dimension

    def __call__(self, run: GraphRun) -> Any:
        value = run.inputs[self.position]
        return value if self.dim is None else value.shape[self.dim]


@dataclass(frozen=True)
class NodeResult:
    name: str

    def __call__(self, run: GraphRun) -> Any:
        return run.results[self.name]


@dataclass(frozen=True)
class Computed:
    """What a function returns for arguments that may hold operands themselves."""

    function: Callable[..., Any]
    args: Any
    kwargs: Any = field(default_factory=dict)

    def __call__(self, run: GraphRun) -> Any:
        args, kwargs = resolve((self.args, self.kwargs), run)
        return self.function(*args, **kwargs)


Operand = GraphInput | NodeResult | Computed


def resolve(arguments: Any, run: GraphRun) -> Any:
    """Replaces each operand among nested arguments with its value in this run."""
    return map_aggregate(arguments, lambda each: each(run) if isinstance(each, Operand) else each)


def stand_in(shape: Sequence[int], dtype: torch.dtype, device: "torch.device | str") -> Tensor:
    """Returns a tensor of this shape, with no values of note, that takes the memory of one element."""
    return torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)


class Sizes:
    """Reads dynamic sizes without comparing them. A comparison would add a guard, and so cause recompiles."""

    def __init__(self, inputs: Sequence[object]) -> None:
        self._sources: dict[Any, GraphInput] = {}
        for position, value in enumerate(inputs):
            sizes = enumerate(value.shape) if isinstance(value, Tensor) and not value.is_nested else [(None, value)]
            for dim, size in sizes:
                if isinstance(size, torch.SymInt):
                    self._sources.setdefault(size.node.expr, GraphInput(position, dim))

    def operand(self, size: Any) -> Any:
        """Turns a size into a number, or an operand that gives it from the inputs' sizes. A shape gives a tuple."""
        if isinstance(size, torch.Size):
            return tuple(map(self.operand, size))
        if not isinstance(size, torch.SymInt):
            return int(size)
        expression = size.node.expr
        if expression in self._sources:
            return self._sources[expression]
        symbols = tuple(expression.free_symbols)
        if not all(symbol in self._sources for symbol in symbols):
            raise NotKnownAhead
        sources = tuple(self._sources[symbol] for symbol in symbols)
        return Computed(_evaluate, (expression, symbols, sources)) if symbols else int(expression)


@functools.lru_cache(maxsize=1024)
def _evaluate(expression: Any, symbols: tuple[Any, ...], values: tuple[int, ...]) -> int:
    return int(expression.subs(list(zip(symbols, values, strict=True))))
