"""How to rebuild each kind of object, found without consuming or changing it, and without running its code."""

import collections
import contextlib
import gc
import io
import marshal
import mmap
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor

from ..program.adapters import accelerate
from ..program.objects.peek import attributes, inherits, is_a, module_of, package_of, slots
from ..program.objects.sizes import LARGE
from ..support import torch_internals
from . import kinds, rebuild
from .memory_blocks import ArrayBlock, bytes_of, host_bytes

LOADER = object()  # stands for the Loader that will read the pickle
_COMPARED_MAP = 16 * LARGE  # the largest writable memory map whose contents are compared
_TENSOR: Any = Tensor


class Recipe(NamedTuple):
    """How to rebuild an object, in the form that `__reduce__` returns."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    state: Any = None
    items: Iterator[Any] | None = None
    pairs: Iterator[tuple[Any, Any]] | None = None
    setter: Callable[[Any, Any], None] | None = None


def lacking(reason: str) -> Recipe:
    return Recipe(rebuild.missing, (reason,))


def unpicklable(value: object) -> Recipe:
    for name in ("stdout", "stderr", "stdin"):
        if value is getattr(sys, name) or value is getattr(sys, f"__{name}__"):
            return Recipe(rebuild.attribute, ("sys", name))
    return lacking(f"an object of type {type(value).__qualname__}, which cannot be saved")


def inert(value: object) -> Recipe:
    return Recipe(rebuild.inert, (f"an object of type {type(value).__qualname__}, which belongs to the old kernel",))


def own_recipe(value: Any) -> Recipe | str:
    """Runs the object's pickling hooks, which may raise, and returns its recipe or the name of a global."""
    for home in ("random", "_inst"), ("numpy.random.mtrand", "_rand"):
        if value is _global(*home):  # `seed` must reach it
            return Recipe(rebuild.attribute, home)
    reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
    made = reduce(value) if reduce else value.__reduce_ex__(5)
    return made if isinstance(made, str) else Recipe(*made)


def size_of_state(value: Any) -> int:
    """Returns how many bytes an object's own recipe would copy, without copying them."""
    if package_of(type(value)) == "pyarrow":
        return int(value.get_total_buffer_size() if hasattr(value, "nbytes") else getattr(value, "size", 0))
    size = sys.getsizeof(value)
    return len(value.getvalue()) if type(value) is io.BytesIO and size <= LARGE and not value.closed else size


def _global(module: str, name: str) -> object:
    """Looks up a dotted name in an imported module, without waking a lazy one."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = vars(found).get(part) if is_a(found, type) else attributes(found).get(part)
        found = found.__func__ if type(found) is staticmethod else found
    return found


def import_path(value: Any) -> tuple[str, str] | None:
    """Returns the module and name under which another process finds a class or function. A module's name is empty."""
    if is_a(value, types.ModuleType):
        name = attributes(value).get("__name__")
        return (name, "") if type(name) is str and name in sys.modules else None
    module: object
    if is_a(value, type):
        module, name = module_of(value), vars(type)["__qualname__"].__get__(value)
    elif type(value) in (types.FunctionType, types.BuiltinFunctionType, kinds.CACHED_FUNCTION):
        module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", "")
    else:
        return None
    return (module, name) if type(module) is str and module != "__main__" and _global(module, name) is value else None


def of_function(function: types.FunctionType, namespace: dict[str, Any]) -> Recipe | None:
    """Gives a function's recipe, or None if it has no module. cloudpickle takes those, but forgets their file names."""
    is_compiled = function.__code__.co_filename.endswith(torch_internals.COMPILED_WRAPPER_FILE)
    if is_compiled and (original := vars(function).get(torch_internals.COMPILED_FUNCTION)) is not None:
        return Recipe(torch.compile, (original,))
    home = function.__globals__.get("__name__")
    if function.__globals__ is namespace:
        home = None
    elif attributes(sys.modules.get(home or "")) is not function.__globals__:
        return None
    names = ("__defaults__", "__kwdefaults__", "__qualname__", "__module__", "__doc__", "__annotations__", "__dict__")
    arguments = (LOADER, marshal.dumps(function.__code__), home, function.__name__, function.__closure__)
    state = {name: getattr(function, name) for name in names}
    return Recipe(rebuild.function, arguments, state, setter=rebuild.set_function)


def of_layer(layer: object, traits: kinds.ClassTraits) -> Recipe:
    """Gives the recipe of an `nn.Module`, without its empty tables of hooks, which are made anew."""
    machinery = rebuild.LAYER_MACHINERY
    state = {name: part for name, part in attributes(layer).items() if name not in machinery or part}
    state.pop(torch_internals.COMPILED_CALL, None)
    parts = state, slots(layer) if traits.has_slots else None
    return Recipe(rebuild.instance, (type(layer),), parts, setter=rebuild.set_layer)


def of_plain(value: Any, traits: kinds.ClassTraits) -> Recipe:
    """Gives the recipe of an object from its attributes and elements. The lists and dicts in it are temporary."""
    cls, base, own = type(value), traits.base, attributes(value)
    if accelerate.shares_state(cls, own):
        return Recipe(rebuild.instance, (cls,), dict(own), setter=rebuild.set_shared_state)
    own, in_slots = dict(own), slots(value) if traits.has_slots else None
    if is_a(value, torch.utils.data.DataLoader) and own.get(torch_internals.PERSISTENT_ITERATOR) is not None:
        own[torch_internals.PERSISTENT_ITERATOR] = rebuild.Workers()
    if base is object:
        setter = rebuild.set_optimizer if is_a(value, torch.optim.Optimizer) else rebuild.set_attributes
        return Recipe(rebuild.instance, (cls,), (own, in_slots), setter=setter)
    if base in kinds.IMMUTABLE_BASES:
        content = list(base.__iter__(value)) if base in (tuple, frozenset) else base.__getnewargs__(value)[0]
        return Recipe(rebuild.container, (cls, base, content), (own, in_slots), setter=rebuild.set_attributes)
    setting = None
    if issubclass(base, dict):
        elements = list(collections.OrderedDict.items(value) if base is collections.OrderedDict else dict.items(value))
        setting = vars(base)["default_factory"].__get__(value) if base is collections.defaultdict else None
    else:
        elements = list(base.__iter__(value))
        setting = vars(base)["maxlen"].__get__(value) if base is collections.deque else None
    # Dicts whose keys double as attributes are often made by `self.__dict__ = self`.
    is_own_dict = issubclass(base, dict) and bool(own) and object.__getattribute__(value, "__dict__") is value
    state = (base, elements, setting, own, in_slots, is_own_dict)
    return Recipe(rebuild.container, (cls, base), state, setter=rebuild.set_container)


def of_special(value: Any) -> Recipe | str:
    """Gives the recipe of an object of one of the few classes that `kinds` calls special."""
    cls = type(value)
    if cls is types.CellType:
        return Recipe(rebuild.cell, (), tuple(gc.get_referents(value)) or None, setter=rebuild.set_cell)
    if cls is weakref.ref or cls in weakref.ProxyTypes:
        if (target := referent(value)) is None:
            return Recipe(rebuild.dead_reference, ())
        return Recipe(weakref.ref if cls is weakref.ref else weakref.proxy, (target,))
    if cls is types.MappingProxyType:
        return Recipe(cls, tuple(gc.get_referents(value)))
    if cls is kinds.CACHED_FUNCTION:
        if import_path(value):
            return own_recipe(value)
        return Recipe(rebuild.cached, (value.__wrapped__, value.cache_parameters()))
    if cls in kinds.FRESH:
        return Recipe(rebuild.fresh, kinds.FRESH[cls])
    if value is torch.default_generator:
        return Recipe(rebuild.attribute, ("torch", "default_generator"))
    if cls is torch.Generator:
        return Recipe(rebuild.generator, (LOADER, str(value.device), value.initial_seed(), bytes_of(value.get_state())))
    if inherits(value, "IPython", "InteractiveShell"):
        return Recipe(rebuild.shell, (LOADER,))
    return Recipe(torch.compile, (attributes(value)["_modules"][torch_internals.COMPILED_MODULE],))


def referent(reference: Any) -> object:
    if type(reference) is weakref.ref:
        return reference()
    with contextlib.suppress(ReferenceError):
        return reference.__sizeof__.__self__
    return None


def of_file(file: Any) -> Recipe:
    if file.closed:
        return Recipe(rebuild.file, (LOADER, os.devnull, "rb", None, None))
    if not isinstance(file.name, str) or not os.path.isfile(file.name):
        return unpicklable(file)
    # `tell` would flush a file that is being written. It raises for a text file that is being iterated over.
    position = os.lseek(file.fileno(), 0, os.SEEK_CUR) if file.writable() else file.tell()
    arguments = (LOADER, os.path.abspath(file.name), file.mode, getattr(file, "encoding", None), position)
    return Recipe(rebuild.file, arguments)


def is_mapped_file(root: Any) -> bool:
    return type(root).__name__ == "memmap" and root.filename is not None and type(root.base) is mmap.mmap


def mapping_of(block: ArrayBlock) -> tuple[Any, ...]:
    """Says where a memory map lies, with a stamp of its file if that is cheap."""
    root, stamp = block.root, None
    if root.mode == "r" or block.size <= _COMPARED_MAP:
        stamp = rebuild.stamp_of_map(root.filename, root.mode, host_bytes(block.address, block.size))
    return os.fspath(root.filename), root.mode, root.offset, block.size, stamp


def is_wrapper(tensor: Tensor) -> bool:
    """Says whether a tensor keeps its data in other tensors, among its attributes."""
    return type(tensor).__torch_dispatch__ is not torch_internals.no_torch_dispatch


def is_paged(tensor: Tensor) -> bool:
    """Says whether bitsandbytes passes off GPU memory as this host tensor. Given a real one, it ends the process."""
    return attributes(tensor).get("is_paged") is True


def plain_view(tensor: Tensor) -> Tensor:
    """Returns the same data, without a subclass's properties. Torch functions must be disabled."""
    return tensor if type(tensor) in (Tensor, torch.nn.Parameter) else Tensor.detach(tensor)


def autograd_state(tensor: Tensor) -> tuple[bool, bool, Tensor | None, tuple[Any, Any]]:
    """Returns `requires_grad`, `is_leaf`, the gradient, and the two tables of hooks."""
    is_leaf = _TENSOR.is_leaf.__get__(tensor)
    gradient = _TENSOR.grad.__get__(tensor) if is_leaf or _TENSOR.retains_grad.__get__(tensor) else None
    return _TENSOR.requires_grad.__get__(tensor), is_leaf, gradient, torch_internals.hooks_of(tensor)


def sparse_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    """Returns the dense tensors inside a sparse one, or none for a dense one."""
    if tensor.layout == torch.strided:
        return ()
    tensor = tensor.detach()
    if tensor.layout == torch.sparse_coo:
        return torch_internals.sparse_indices(tensor), torch_internals.sparse_values(tensor)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def of_rare_tensor(tensor: Tensor) -> Recipe:
    """Gives the recipe of a quantized or nested tensor, which only torch.save can take apart. That runs hooks."""
    if not tensor.is_cpu:
        return unpicklable(tensor)
    saved = io.BytesIO()
    torch.save(tensor, saved)
    return Recipe(rebuild.saved_tensor, (saved,))
