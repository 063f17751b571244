"""The functions that saved state names. Old state must still open, so never rename one or change its arguments.

Most run inside `call` or `finish`, so what cannot be rebuilt becomes a `Missing`, and the rest of the state loads.
"""

import collections
import functools
import importlib
import io
import marshal
import os
import sys
import types
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch

from ..program.adapters import pandas
from ..support import torch_internals
from . import imports
from .loading import Loader
from .missing import Inert, Missing, MissingError, Remains, failed, reason_for

# The attributes of every module that are empty containers until something is put into them.
LAYER_MACHINERY = {name: type(part) for name, part in vars(torch.nn.Module()).items() if isinstance(part, (dict, set))}


def call(loader: Loader, number: int, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Makes the object with this number, unless it exists. `finish` then gives it its state."""
    if number in loader.numbered:
        return loader.numbered[number]
    lacking = next((each for each in (function, *arguments) if type(each) is Missing), None)
    if lacking is not None and function is instance and not loader.for_replay:
        loader.mark_broken(remains := Remains(), lacking)
        return loader.numbered.setdefault(number, remains)
    try:
        made = function(*arguments) if lacking is None else lacking
    except Exception as error:
        made = failed(error)
    return loader.numbered.setdefault(number, made)


def finish(made: Any, parts: tuple[Loader, Callable[[Any, Any], None], Any]) -> None:
    loader, setter, state = parts
    try:
        if not issubclass(type(made), Missing) and loader.takes_state(made):
            setter(made, state)
    except Exception as error:
        loader.mark_broken(made, failed(error))


def earlier(loader: Loader, number: int) -> Any:
    """Returns the object with this number, which an earlier pickle has made."""
    return loader.numbered.get(number, Missing("something that failed to load"))


def late(loader: Loader, key: int) -> Any:
    return loader.late(key)


def missing(reason: str) -> Missing:
    return Missing(reason)


def inert(reason: str) -> Missing:
    return Inert(reason)


def set_state(made: Any, state: Any) -> None:
    """Sets an object's state as pickle does by default."""
    if hasattr(type(made), "__setstate__"):
        made.__setstate__(state)
    else:
        set_attributes(made, state if isinstance(state, tuple) and len(state) == 2 else (state, None))


def instance(kind: type) -> Any:
    return object.__new__(kind)


def set_attributes(made: Any, state: tuple[dict[str, Any] | None, dict[str, Any] | None]) -> None:
    if state[0]:
        object.__getattribute__(made, "__dict__").update(state[0])
    for name, value in (state[1] or {}).items():
        object.__setattr__(made, name, value)


def set_layer(made: Any, state: tuple[dict[str, Any], dict[str, Any] | None]) -> None:
    if type(made) is Remains:
        object.__setattr__(made, "__class__", torch.nn.Module)
    set_attributes(made, ({name: empty() for name, empty in LAYER_MACHINERY.items()} | state[0], state[1]))


def simple_layer(loader: Loader, number: int, kind: type, state: bytes) -> Any:
    names, settings, *stores = marshal.loads(state)
    is_new = number not in loader.numbered
    if type(made := call(loader, number, instance, (kind,))) is not Missing and is_new:
        tensors = [{name: row and loader.tensor(-row) for name, row in store.items()} for store in stores]
        own = dict(zip((*names, "_parameters", "_buffers"), (*settings, *tensors), strict=True))
        finish(made, (loader, set_layer, (own, None)))
    return made


def set_optimizer(made: Any, state: tuple[dict[str, Any], dict[str, Any] | None]) -> None:
    set_attributes(made, state)
    # Optimizer's constructor does this for the class. Wrappers such as accelerate's never call it, and have no hooks.
    if torch_internals.enable_step_hooks and torch_internals.STEP_HOOKS in state[0]:
        torch_internals.enable_step_hooks(made)


def container(kind: type, base: Any, *content: Any) -> Any:
    """Makes an object of a class that derives from a built-in one."""
    return base.__new__(kind, *content)


def set_container(made: Any, state: tuple[Any, ...]) -> None:
    base, elements, setting, attributes, slots, is_own_dict = state
    base.clear(made)
    if base is collections.deque:
        base.__init__(made, elements, setting)
    elif issubclass(base, dict):
        for key, value in elements:
            base.__setitem__(made, key, value)
        if base is collections.defaultdict:
            vars(base)["default_factory"].__set__(made, setting)
    else:
        base.__init__(made, elements)
    if is_own_dict:
        object.__setattr__(made, "__dict__", made)
    else:
        set_attributes(made, (attributes, slots))


def dead_reference() -> Any:
    return weakref.ref(set())


def set_shared_state(made: Any, state: dict[str, Any]) -> None:
    """Sets the one `__dict__` that all instances of one of accelerate's state classes share."""
    shared = type(made)._shared_state
    if not shared:
        shared.update(state)
    made.__dict__ = shared


def module(name: str, submodules: tuple[str, ...]) -> types.ModuleType:
    return imports.with_submodules(name, submodules)


def function(
    loader: Loader, code: bytes, module_name: str | None, name: str, closure: tuple[Any, ...] | None
) -> types.FunctionType:
    if (python := loader.index["python"]) != sys.implementation.cache_tag:
        raise MissingError(f"a function compiled for {python}")
    home = loader.namespace if module_name is None else vars(importlib.import_module(module_name))
    return types.FunctionType(marshal.loads(code), home, name, None, closure)


def set_function(made: types.FunctionType, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(made, name, value)


def cached(wrapped: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(wrapped)


def cell() -> types.CellType:
    return types.CellType()


def set_cell(made: types.CellType, state: tuple[Any]) -> None:
    made.cell_contents = state[0]


def tensor(
    loader: Loader, key: int, dtype: torch.dtype, layout: tuple[Any, ...], kind: type, requires_grad: bool
) -> Any:
    """Makes a tensor of format 1, which `set_tensor` completes."""
    storage = loader.storage(key)
    *geometry, conjugate = layout
    made = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *geometry)
    made = made.conj() if conjugate else made
    return loader.over_storage(torch_internals.make_subclass(kind, made, requires_grad), key)


def listed_tensor(loader: Loader, key: int, kind: type, conjugate: bool, negated: bool) -> Any:
    return loader.tensor(key, kind, conjugate, negated)


def set_tensor_extras(made: torch.Tensor, state: tuple[Loader, Any, dict[str, Any], tuple[Any, ...]]) -> None:
    loader, gradient, attributes, hooks = state
    made.__dict__.update(attributes)
    for name, table in zip(torch_internals.TENSOR_HOOKS, hooks, strict=True):
        if table is not None:
            setattr(made, name, table)
    if gradient is not None:
        loader.set_gradient(made, gradient)


def set_tensor(made: torch.Tensor, state: tuple[Loader, Any, dict[str, Any], bool]) -> None:
    loader, gradient, attributes, had_graph = state
    set_tensor_extras(made, (loader, gradient, attributes, (None, None)))
    if had_graph:
        loader.detached.append(made)


def sparse(layout: str, size: tuple[int, ...], parts: tuple[Any, ...], coalesced: bool) -> torch.Tensor:
    if lacking := [part for part in parts if isinstance(part, Missing)]:
        raise MissingError(reason_for(lacking[0]))
    if layout == "sparse_coo":
        return torch.sparse_coo_tensor(parts[0], parts[1], size, is_coalesced=coalesced, check_invariants=False)
    compressed, plain, values = parts
    kind = getattr(torch, layout)
    return torch.sparse_compressed_tensor(compressed, plain, values, size, layout=kind, check_invariants=False)


def sparse_tensor(loader: Loader, geometry: tuple[Any, ...], kind: type, requires_grad: bool) -> Any:
    made = torch_internals.make_subclass(kind, sparse(*geometry), requires_grad)
    loader.parts[id(made)] = geometry[2]
    return made


def array(loader: Loader, key: int, layout: tuple[Any, ...]) -> Any:
    memory, is_private = loader.array_memory(key)
    made = _array_over(memory, layout)
    if is_private:  # so that it owns its memory again, and can be resized
        made = made.copy(order="K")
    made.flags.writeable = layout[-1]
    return loader.over_storage(made, key)


def _array_over(memory: Any, layout: tuple[Any, ...]) -> Any:
    dtype, shape, strides, offset, _ = layout
    numpy = importlib.import_module("numpy")
    is_empty = 0 in shape or not dtype.itemsize
    return numpy.empty(shape, dtype) if is_empty else numpy.ndarray(shape, dtype, memory, offset, strides)


def mapped_array(loader: Loader, mapping: tuple[Any, ...], layout: tuple[Any, ...], kind: type) -> Any:
    path, mode, offset, size, stamp = mapping
    numpy = importlib.import_module("numpy")
    mapped = numpy.memmap(path, numpy.uint8, "r+" if mode == "w+" else mode, offset, size)
    if not loader.for_replay and (stamp is None or stamp != stamp_of_map(path, mode, mapped)):
        raise MissingError(f"a memory map of {path}, which {'may have' if stamp is None else 'has'} changed since")
    made = _array_over(mapped, layout).view(kind)
    if kind is numpy.memmap:
        made._mmap, made.filename, made.offset, made.mode = mapped._mmap, mapped.filename, offset, mode
    made.flags.writeable = layout[-1]
    return made


def stamp_of_map(path: str, mode: str, data: Any) -> object:
    """Returns what shows that a memory map's file is the same. A write through a map may not change the date."""
    return ((status := os.stat(path)).st_size, status.st_mtime_ns) if mode == "r" else zlib.crc32(data)


def object_array(shape: tuple[int, ...]) -> Any:
    return importlib.import_module("numpy").empty(shape, object)


def set_objects(made: Any, state: tuple[Loader, list[Any]]) -> None:
    loader, elements = state
    flat = made.reshape(-1)
    for position, element in enumerate(elements):
        flat[position] = element
    loader.parts[id(made)] = elements


def table(loader: Loader, layout: tuple[Any, ...], *parts: Any) -> Any:
    made = pandas.build_table(layout, list(parts))
    loader.parts[id(made)] = parts
    return made


def saved_tensor(saved: io.BytesIO) -> Any:
    saved.seek(0)
    return torch.load(saved, weights_only=False)


def generator(loader: Loader, device: str, seed: int, state: bytes) -> torch.Generator:
    made = torch.Generator(device).manual_seed(seed)
    if device == "cpu" or not loader.for_replay:  # in a replay, a CPU generator plays the GPU's
        made.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    return made


def attribute(module_name: str, name: str) -> Any:
    return getattr(importlib.import_module(module_name), name)


def fresh(module_name: str, name: str) -> Any:
    """Makes a new lock, stream or event in place of the old one."""
    return attribute(module_name, name)()


def shell(loader: Loader) -> Any:
    return loader.namespace["get_ipython"]()


def file(loader: Loader, path: str, mode: str, encoding: str | None, position: int | None) -> Any:
    writable = bool(set(mode) & set("wax+"))
    if writable and not loader.for_replay:
        raise MissingError("a file that was open for writing")
    mode = mode if "r" in mode else "ab" if "b" in mode else "a"
    opened = open(path, mode, encoding=encoding)  # noqa: SIM115
    if position is None:
        opened.close()
    elif "r" in mode:
        opened.seek(position)
    return opened


class Workers:
    """Stands for the persistent workers of a DataLoader, and starts new ones when the next epoch begins."""

    def _reset(self, data_loader: Any) -> None:
        # Running workers draw no seed for a new epoch, so neither may these, or the shuffle would differ.
        generator, data_loader.generator = data_loader.generator, torch.Generator()
        try:
            setattr(data_loader, torch_internals.PERSISTENT_ITERATOR, torch_internals.new_iterator(data_loader))
        finally:
            data_loader.generator = generator
