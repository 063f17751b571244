"""Lists what an object holds, without running any of its code."""

import collections
import gc
import itertools
import keyword
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ...support import torch_internals
from .peek import MODULE_STORES, attributes, is_a, package_of, slots

_LEAVES = (str, bytes, int, float, types.ModuleType, types.CodeType, types.FrameType, types.BuiltinFunctionType)
_SCALARS = {int, float, bool, str, bytes, type(None)}
_COLLECTIONS: tuple[Any, ...] = (list, tuple, collections.deque, set, frozenset)
_MODULE_MACHINERY = frozenset(vars(torch.nn.Module())) - {"training"}
UNWRITABLE = "[...]"  # the step to a child that no plain expression reaches

Held = tuple[str, Any]  # a path or a step, and the value that it leads to


def children(value: object, limit: int = sys.maxsize) -> list[Held]:
    """Lists the first `limit` things that `value` holds directly, each with its step: `.name`, `[0]` or `['key']`.

    Elements come first, then a module's children, parameters and buffers, then attributes and slots. Classes,
    functions and Python modules have none, and the numbers in an array or a tensor are not children.
    """
    if is_a(value, *_LEAVES, type, types.FunctionType):
        return []
    return list(itertools.islice(itertools.chain(_elements(value, limit), _named(value)), limit))


def nearest_first(
    roots: Iterable[Held], parts_of: Callable[[Any], Iterable[Held]], limit: int, depth: int = sys.maxsize
) -> Iterator[tuple[str, Any, tuple[Any, ...]]]:
    """Yields the roots and the objects within them, each once, with its shortest path and its holders along that."""
    waiting: collections.deque[tuple[str, Any, tuple[Any, ...]]] = collections.deque((*each, ()) for each in roots)
    seen: dict[int, Any] = {}  # an object that was freed would give its id to another
    while waiting and len(seen) < limit:
        path, value, holders = found = waiting.popleft()
        if id(value) not in seen:
            seen[id(value)] = value
            yield found
            parts = parts_of(value) if len(holders) < depth and len(waiting) < limit else ()
            waiting += [(path + step, part, (*holders, value)) for step, part in parts if type(part) not in _SCALARS]


def _elements(value: Any, limit: int) -> list[Held]:
    if is_a(value, dict):
        kind = collections.OrderedDict if is_a(value, collections.OrderedDict) and _has_plain_keys(value) else dict
        return [(_key_step(key), part) for key, part in list(itertools.islice(kind.items(value), limit))]
    for base in _COLLECTIONS:
        if is_a(value, base):
            parts = list(itertools.islice(base.__iter__(value), limit))
            return [(UNWRITABLE if base in (set, frozenset) else f"[{n}]", part) for n, part in enumerate(parts)]
    return []


def _has_plain_keys(mapping: Any) -> bool:
    """Says whether hashing the keys, as iterating over an OrderedDict does, runs none of the user's code."""
    return set(map(type, dict.keys(mapping))) <= {str, int}


def _named(value: object) -> Iterator[Held]:
    own = attributes(value) | slots(value)
    if is_a(value, torch.nn.Module):
        indexed = is_a(value, torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ParameterList)
        for store in MODULE_STORES:
            for name, part in list(dict.items(own[store])) if is_a(own.get(store), dict) else ():
                if part is not None and type(name) is str:
                    yield (f"[{name}]" if indexed and name.isdecimal() else _name_step(name)), part
        own = {name: part for name, part in own.items() if name not in _MODULE_MACHINERY}
    yield from ((_name_step(name), part) for name, part in own.items() if type(name) is str)


def _name_step(name: str) -> str:
    return f".{name}" if name.isidentifier() and not keyword.iskeyword(name) else f"[{name!r}]"


def _key_step(key: object) -> str:
    parts = key if type(key) is tuple else (key,)
    plain = all(type(part) in (str, int, bool, float, bytes, type(None)) for part in parts)
    return f"[{key!r}]" if plain else UNWRITABLE


def contents(
    value: object, namespace: dict[str, Any], limit: int = sys.maxsize, known: Mapping[int, Sequence[Any]] | None = None
) -> Iterator[Any]:
    """Yields all that `value` keeps alive, nearest first, but not the globals of its functions or library classes.

    Unlike `children`, this also enters closures, bound methods and objects written in C, to which no path leads.
    `known` gives, by id(), what to take as an object's parts.
    """
    seen = {id(value), id(namespace)}
    waiting = collections.deque([value])
    while waiting and len(seen) < limit:
        holder = waiting.popleft()
        yield holder
        for part in known[id(holder)] if known and id(holder) in known else _referents(holder, limit):
            if id(part) not in seen and not issubclass(type(part), _LEAVES):
                seen.add(id(part))
                waiting.append(part)


def _referents(value: Any, limit: int) -> list[Any]:
    kind = type(value)
    if issubclass(kind, _LEAVES) or (issubclass(kind, type) and package_of(value) != "__main__"):
        return []
    if kind is types.FunctionType:
        return [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
    if issubclass(kind, torch.Tensor):
        is_sparse = value.layout == torch.sparse_coo
        sparse = [torch_internals.sparse_indices(value), torch_internals.sparse_values(value)] if is_sparse else []
        return [*attributes(value).values(), *sparse, *torch_internals.hooks_of(value)]
    if kind in (list, tuple, dict, set) and len(value) > limit // 4:
        return []
    return gc.get_referents(value)
