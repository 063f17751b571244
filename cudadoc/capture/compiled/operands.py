"""The arguments of a plan's steps. They keep nothing of the graph, and get their values each time that it runs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate


class Unknown(Exception):
    """It cannot be worked out from the graph's inputs."""


@dataclass
class Run:
    inputs: Sequence[Any]
    results: dict[str, Any]  # by the name of the node


@dataclass(frozen=True)
class GraphInput:
    position: int
    dim: int | None = None  # if given, the input's size in this dimension

    def __call__(self, run: Run) -> Any:
        value = run.inputs[self.position]
        return value if self.dim is None else value.shape[self.dim]


@dataclass(frozen=True)
class Result:
    name: str

    def __call__(self, run: Run) -> Any:
        return run.results[self.name]


@dataclass(frozen=True)
class Formula:
    """A dynamic size, in terms of those of the inputs."""

    expression: Any
    symbols: tuple[Any, ...]
    sources: tuple[GraphInput, ...]

    def __call__(self, run: Run) -> int:
        return _evaluate(self.expression, self.symbols, tuple(source(run) for source in self.sources))


@dataclass(frozen=True)
class Shaped:
    """Stands for a tensor that the graph has yet to compute. It takes the memory of one element."""

    shape: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device

    def __call__(self, run: Run) -> Tensor:
        shape = resolve(self.shape, run)
        return torch.empty_strided(shape, [0] * len(shape), dtype=self.dtype, device=self.device)


@dataclass(frozen=True)
class InBounds:
    """An index that cannot fail. A good value means what it did, with a negative one counted from the end."""

    index: Result
    sizes: tuple[Any, ...]  # of the dimensions that it runs along

    def __call__(self, run: Run) -> Any:
        index, size = self.index(run), min(resolve(self.sizes, run))
        return index % size if len(self.sizes) == 1 else index.clamp(-size, size - 1)


def resolve(arguments: Any, run: Run) -> Any:
    def value_of(operand: Any) -> Any:
        return operand(run) if isinstance(operand, (GraphInput, Result, Formula, Shaped, InBounds)) else operand

    return map_aggregate(arguments, value_of)


@functools.lru_cache(maxsize=1024)
def _evaluate(expression: Any, symbols: tuple[Any, ...], values: tuple[int, ...]) -> int:
    return int(expression.subs(list(zip(symbols, values, strict=True))))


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
        if isinstance(size, torch.Size):
            return tuple(map(self.operand, size))
        if not isinstance(size, torch.SymInt):
            return int(size)
        expression = size.node.expr
        if expression in self._sources:
            return self._sources[expression]
        symbols = tuple(expression.free_symbols)
        if not all(symbol in self._sources for symbol in symbols):
            raise Unknown
        sources = tuple(self._sources[symbol] for symbol in symbols)
        return Formula(expression, symbols, sources) if symbols else int(expression)

    def shaped(self, tensor: Tensor) -> Shaped:
        return Shaped(self.operand(tensor.shape), tensor.dtype, tensor.device)
