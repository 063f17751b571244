"""Pickles variables before a cell. None of their code runs: memory, and what needs hooks, is only referred to."""

import collections
import contextlib
import functools
import marshal
import operator
import sys
import time
import traceback
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils.data import DataLoader, Dataset

from ..program.adapters import pandas
from ..program.objects.peek import attributes, is_a
from ..program.objects.sizes import LARGE, is_large, weight
from ..program.source.usage import globals_of
from ..support import faults, torch_internals
from . import rebuild, reducers
from .archive import OverLimit
from .digest import Budget, DigestWalk
from .kinds import ClassTraits, traits_of
from .memory_blocks import address_of, block_of
from .reducers import LOADER, Recipe
from .references import HOST, CopyPriority, Deferred, Snapshot, Stored

_NUMBERS = frozenset({int, float, bool, type(None)})
_TEXTS = frozenset({str, bytes, bytearray})
CONTAINERS = frozenset({list, tuple, dict, set, frozenset})
_QUANTIZED = frozenset({torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4})
_LAYER_ATTRIBUTES = vars(torch.nn.Module)["__dict__"].__get__
_children_and_hooks = operator.itemgetter(*rebuild.LAYER_MACHINERY.keys() - {"_parameters", "_buffers"})
_REDUCERS: dict[str, Callable[[Any], Recipe | str]] = {"holder": reducers.own_recipe, "special": reducers.of_special}
_REDUCERS |= {"file": reducers.of_file, "inert": reducers.inert, "unsavable": reducers.unpicklable}
_FEW = 32  # a container with no more elements is never judged as a whole
_NEARBY = 300  # references
_SAFE_DEPTH = 4000


class Pickler(cloudpickle.Pickler):
    """Pickles variables into `file`, and notes in `snapshot` what it leaves out. Torch functions must be disabled.

    Objects keep their identity across everything that one Pickler writes.
    A persistent id is "loader", "namespace", the key of a late object, or minus the key of a tensor.
    """

    max_objects: float = 60_000  # in one variable that is on the host

    def __init__(self, file: Any, snapshot: Snapshot, deadline: float, in_band: Any = None) -> None:
        super().__init__(file, protocol=5, buffer_callback=in_band)
        self._snapshot, self._deadline = snapshot, deadline
        self.globals_read: set[str] = set()
        self.met: dict[int, bool] = {}  # by id(): containers of interest, and whether they have been pickled
        self.keeps_optimizer_state = True
        self.with_gpu: set[str] = set()  # the variables that hold GPU data or a model
        self.objects = 0  # in the last variable
        self._alive: list[object] = []  # so that no id() in `snapshot` is used again meanwhile
        self._variable, self._reached = "", True
        self._priorities: dict[int, CopyPriority] = {}  # by id() of a tensor, where its owner says more than it does
        self._layer_classes: set[type] = set()
        self._temporary: set[int] = set()  # made for a recipe, so they could not be found again later

    def add(self, name: str, value: object, reached: bool, named: bool = True) -> None:
        """Pickles one variable. Raises OverLimit or whatever pickling raises, after which the output is of no use."""
        self._variable, self._reached, self.objects = name, reached, 0
        self.dump((name if named else "", value))

    def has_met(self, value: object) -> bool:
        """Says whether a variable's value is part of what has been pickled."""
        identity = id(value)
        return identity in self._snapshot.keys or identity in self._snapshot.late or self.met.get(identity, False)

    def persistent_id(self, value: Any) -> Any:
        cls = type(value)
        self.objects += 1
        if not self.objects & 1023:
            is_too_many = self.objects > self.max_objects and self._variable not in self.with_gpu
            if is_too_many or time.monotonic() > self._deadline:
                raise OverLimit
        if cls in _TEXTS:
            return self._late_key(value) if len(value) > LARGE else None
        if cls in _NUMBERS:
            return None
        if cls in CONTAINERS:
            return self._container_id(value)
        if cls is Tensor or cls is Parameter:
            return self._ordinary_tensor_id(value)
        return "loader" if value is LOADER else None

    def _container_id(self, value: Any) -> Any:
        if value is self._snapshot.namespace:
            return "namespace"
        if (identity := id(value)) in self._snapshot.late:
            return self._snapshot.late[identity].key
        if identity in self.met:
            self.met[identity] = True
        is_late = len(value) > _FEW and identity not in self._temporary and is_large(value)
        return self._late_key(value) if is_late else None

    def _late_key(self, value: object) -> int | None:
        return self._snapshot.defer(value, self._variable, self._reached)

    def _ordinary_tensor_id(self, tensor: Tensor) -> int | None:
        """Returns a tensor's persistent id, or None if it needs a recipe. Thousands take this path, so it is short."""
        try:
            if tensor.__dict__ or tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
                return None
            if (requires_grad := tensor.requires_grad) and torch_internals.hooks_of(tensor) != (None, None):
                return None
            gradient = tensor.grad if (is_leaf := tensor.is_leaf) or tensor.retains_grad else None
            if gradient is not None and not _is_ordinary(gradient):
                return None
            return -self._row(tensor, tensor, requires_grad, gradient, is_leaf)
        except RuntimeError:  # it has no storage or no single shape, which the recipe will find too
            return None

    def _row(self, tensor: Tensor, plain: Tensor, requires_grad: bool, gradient: Tensor | None, is_leaf: bool) -> int:
        """Adds a TensorRow for a dense tensor, and returns its key."""
        if (key := self._known_row(tensor)) is not None:
            return key
        shape, stride, dtype = plain.shape, plain.stride(), plain.dtype
        device = plain.get_device() if plain.is_cuda else HOST
        if dtype in _QUANTIZED or (device == HOST and not (plain.is_cpu or plain.is_meta)):
            raise RuntimeError("it is no ordinary tensor")
        if is_parameter := type(tensor) is not Tensor and issubclass(type(tensor), Parameter):
            priority = CopyPriority.TRAINED if requires_grad else CopyPriority.FROZEN
        else:
            priority = self._priorities.get(id(tensor), CopyPriority.INPUT)
        if device != HOST:
            self.with_gpu.add(self._variable)
        stored = 0 if device == HOST and plain.is_meta else self._storage_key(plain.untyped_storage(), device, priority)
        gradient_row = 0
        if gradient is not None:
            self._priorities[id(gradient)] = CopyPriority.GRADIENT
            gradient_row = self._row(gradient, gradient, False, None, True)
        self._snapshot.keys[id(tensor)] = key = self._snapshot.next_key()
        geometry = stored, dtype, plain.storage_offset(), shape, stride
        self._snapshot.tensors[key] = (*geometry, is_parameter, requires_grad, gradient_row, not is_leaf)
        self._alive.append(tensor)
        return key

    def _known_row(self, tensor: Tensor) -> int | None:
        return self._snapshot.keys.get(id(tensor))

    def _storage_key(self, storage: Any, device: int, priority: CopyPriority) -> int:
        place = storage.data_ptr(), storage.nbytes(), device
        new = Stored(self._snapshot.next_key(), storage, *place, priority, self._variable, self._reached)
        return self._register(torch_internals.storage_identity(storage), new).key

    def _register(self, identity: int, new: Stored) -> Stored:
        """Returns the entry for a storage's or an array's memory, which is `new` unless it has been met before."""
        return self._snapshot.storages.setdefault(identity, new)

    def note_gpu_tensors(self, tensors: list[Tensor], late: Deferred) -> None:
        """Has the GPU tensors inside a late object copied now, although they are pickled after the failure."""
        self._variable, self._reached = late.variable, late.reached
        for tensor in tensors:
            with faults.may_fail("reading a tensor"):
                for part in (tensor, *reducers.sparse_parts(reducers.plain_view(tensor))):
                    self._of_tensor(part)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.FunctionType and value.__module__ == rebuild.__name__:
            return NotImplemented
        try:
            if type(value) in self._layer_classes and (short := self._of_simple_layer(value)):
                return short
            recipe = self._recipe(value, traits_of(type(value)))
        except RecursionError:
            raise
        except Exception as error:
            faults.note("reading an object", error)
            recipe = reducers.unpicklable(value)
        if not isinstance(recipe, Recipe):
            return recipe or NotImplemented
        made = LOADER, self._number(value), recipe.function, recipe.arguments
        state = None if recipe.state is None else (LOADER, recipe.setter or rebuild.set_state, recipe.state)
        return rebuild.call, made, state, recipe.items, recipe.pairs, rebuild.finish

    def _of_simple_layer(self, layer: Any) -> tuple[Any, ...] | None:
        """Reduces a module that has only settings and ordinary tensors to one string, since a model has thousands."""
        own = _LAYER_ATTRIBUTES(layer)
        names = _setting_names(tuple(own))
        if len(names) < 2 or len(own) - len(names) < len(rebuild.LAYER_MACHINERY):  # its constructor did not run
            return None
        if any(_children_and_hooks(own)) or id(layer) in self._snapshot.late:
            return None
        settings = operator.itemgetter(*names)(own)
        if not (_NUMBERS.issuperset(map(type, settings)) or all(map(_is_setting, settings))):
            return None
        stores: list[dict[str, int | None]] = []
        for store in own["_parameters"], own["_buffers"]:
            if type(store) is not dict:
                return None
            if store and store is own["_buffers"]:
                self._priorities.update(dict.fromkeys(map(id, store.values()), CopyPriority.FROZEN))
            stores.append(rows := {})
            for name, tensor in store.items():
                is_ordinary = type(tensor) is Parameter or type(tensor) is Tensor
                rows[name] = row = self._ordinary_tensor_id(tensor) if is_ordinary else None
                if row is None and tensor is not None:
                    return None
        state = marshal.dumps((names, settings, *stores))
        return rebuild.simple_layer, (LOADER, self._number(layer), type(layer), state)

    def _number(self, value: object) -> int:
        """Returns the number by which another pickle refers to the same object. A tensor's is the key of its row."""
        keys = self._snapshot.keys
        return keys.get(id(value)) or keys.setdefault(id(value), self._snapshot.next_key())

    def _recipe(self, value: Any, traits: ClassTraits) -> Recipe | str | None:
        """Gives an object's recipe. Any other result means that the object is saved by its name."""
        if known := self._snapshot.late.get(id(value)):
            return Recipe(rebuild.late, (LOADER, known.key))
        match traits.method:
            case "plain":
                return self._of_plain(value, traits)
            case "code":
                return self._of_code(value)
            case "tensor":
                return self._of_tensor(value)
            case "array":
                return self._of_array(value)
            case "attributes_or_hooks":
                nearby = DigestWalk(Budget(_NEARBY)).of(value)
                return self._by_hooks(value) if nearby.opaque and not nearby.gpu else self._of_plain(value, traits)
            case "value" | "stateful":
                return self._if_large(value, reducers.size_of_state(value)) or reducers.own_recipe(value)
            case "table":
                layout, parts = pandas.table_parts(value)
                size = sum(map(_weight_of_column, parts))
                return self._if_large(value, size) or Recipe(rebuild.table, (LOADER, layout, *parts))
            case "enum":
                return Recipe(type(value), (attributes(value)["_value_"],))
            case "hooks_only":
                return self._by_hooks(value)
        return _REDUCERS[traits.method](value)

    def _by_hooks(self, value: object) -> Recipe | str:
        """Leaves an object until a failure, when its own pickling hooks may run."""
        return Recipe(rebuild.late, (LOADER, self._late_key(value)))

    def _if_large(self, value: object, size: int) -> Recipe | None:
        """Leaves an object until a failure if it is large."""
        return Recipe(rebuild.late, (LOADER, self._late_key(value))) if size > LARGE else None

    def _of_plain(self, value: Any, traits: ClassTraits) -> Recipe:
        cls = type(value)
        if issubclass(cls, torch.nn.Module) and traits.base is object:
            self.with_gpu.add(self._variable)  # or it may be about to: a model's objects are never left for later
            if buffers := attributes(value).get("_buffers"):  # quantised weights are often buffers
                self._priorities.update(dict.fromkeys(map(id, dict.values(buffers)), CopyPriority.FROZEN))
            if not traits.has_slots:
                self._layer_classes.add(cls)
            return reducers.of_layer(value, traits)
        if traits.base is not object and (late := self._if_large(value, weight(value))):
            return late
        recipe = reducers.of_plain(value, traits)
        if issubclass(cls, torch.optim.Optimizer):
            if not self.keeps_optimizer_state and "state" in attributes(value) and traits.base is object:
                recipe.state[0]["state"] = collections.defaultdict(dict)
            for state in [state for state in attributes(value).get("state", {}).values() if is_a(state, dict)]:
                self._priorities.update(dict.fromkeys(map(id, dict.values(state)), CopyPriority.TRAINED))
        elif issubclass(cls, (DataLoader, Dataset)):
            with contextlib.suppress(TypeError):  # it has slots
                self._snapshot.weak[id(value)] = weakref.ref(value)
        return self._with_temporaries(recipe)

    def _with_temporaries(self, recipe: Recipe) -> Recipe:
        """Notes the containers that were made for a recipe, which must not be left for later."""
        for part in (*recipe.arguments, *(recipe.state if type(recipe.state) is tuple else [recipe.state])):
            if type(part) in CONTAINERS and len(part) > _FEW:
                self._temporary.add(id(part))
                self._alive.append(part)
        return recipe

    def _of_code(self, value: Any) -> Recipe | None:
        if path := reducers.import_path(value):
            module, name = path
            return None if name else Recipe(rebuild.module, (module, self._snapshot.submodules))
        if is_a(value, types.ModuleType):
            return reducers.unpicklable(value)
        self._snapshot.weak[id(value)] = weakref.ref(value)
        if type(value) is types.FunctionType:
            if value.__globals__ is self._snapshot.namespace:
                self.globals_read |= globals_of(value.__code__)
            if recipe := reducers.of_function(value, self._snapshot.namespace):
                return recipe
        made = super().reducer_override(value)
        return None if made is NotImplemented else Recipe(*made)

    def _of_tensor(self, tensor: Any) -> Recipe | str:
        if torch.nn.parameter.is_lazy(tensor):  # its own recipe forgets where it is to be made
            return Recipe(type(tensor), (tensor.requires_grad, str(tensor.device), tensor.dtype))
        if reducers.is_paged(tensor):
            return reducers.lacking("the paged state of a bitsandbytes optimizer")
        if reducers.is_wrapper(tensor):
            return self._by_hooks(tensor)
        plain = reducers.plain_view(tensor)
        if plain.is_quantized or plain.is_nested:
            return self._by_hooks(tensor) if plain.is_cpu else reducers.unpicklable(tensor)
        requires_grad, is_leaf, gradient, hooks = reducers.autograd_state(tensor)
        if gradient is not None:
            self._priorities[id(gradient)] = CopyPriority.GRADIENT
        state = LOADER, gradient, dict(attributes(tensor)), hooks
        if plain.layout != torch.strided:
            layout, parts = str(plain.layout).removeprefix("torch."), reducers.sparse_parts(plain)
            geometry = layout, tuple(plain.shape), parts, layout == "sparse_coo" and plain.is_coalesced()
            sparse = LOADER, geometry, type(tensor), requires_grad
            return Recipe(rebuild.sparse_tensor, sparse, state, setter=rebuild.set_tensor_extras)
        row = self._row(tensor, plain, requires_grad, None, is_leaf)
        arguments = LOADER, row, type(tensor), plain.is_conj(), plain.is_neg()
        return Recipe(rebuild.listed_tensor, arguments, state, setter=rebuild.set_tensor_extras)

    def _of_array(self, array: Any) -> Recipe | str:
        if array.dtype.hasobject:
            if array.dtype.kind != "O":
                return self._by_hooks(array)
            if late := self._if_large(array, weight(array)):
                return late
            recipe = Recipe(rebuild.object_array, (array.shape,), (LOADER, array.ravel().tolist()))
            return self._with_temporaries(recipe._replace(setter=rebuild.set_objects))
        block = block_of(array)
        offset = address_of(array) - block.address if array.size else 0
        layout = array.dtype, array.shape, array.strides, offset, array.flags.writeable
        if reducers.is_mapped_file(block.root):
            return Recipe(rebuild.mapped_array, (LOADER, reducers.mapping_of(block), layout, type(array)))
        place = block.root, block.address, block.size, HOST, CopyPriority.INPUT
        new = Stored(self._snapshot.next_key(), *place, self._variable, self._reached, late=block.foreign)
        stored = self._register(id(block.root), new)
        stored.viewed |= not array.flags.owndata
        return Recipe(rebuild.array, (LOADER, stored.key, layout))


@functools.lru_cache
def _setting_names(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if name not in rebuild.LAYER_MACHINERY)


def _is_setting(value: Any) -> bool:
    if type(value) is tuple:
        return len(value) <= _FEW and _NUMBERS.issuperset(map(type, value))
    return type(value) in _NUMBERS or (type(value) is str and len(value) < 1000)


def _is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not (tensor.is_conj() or tensor.is_neg())


def _weight_of_column(part: Any) -> int:
    """Estimates the size of a part of a table. pandas keeps some columns in wrappers around arrays."""
    if traits_of(type(part)).method == "table":
        return sum(map(_weight_of_column, pandas.table_parts(part)[1]))
    inner = [part, *attributes(part).values(), *([part._ndarray] if traits_of(type(part)).method == "holder" else [])]
    return sum(
        reducers.size_of_state(each) if traits_of(type(each)).method == "value" else weight(each) for each in inner
    )


@contextlib.contextmanager
def bounded_recursion() -> Iterator[None]:
    """Lowers a raised recursion limit. Before Python 3.12, nothing else keeps pickle from overflowing the stack."""
    limit = sys.getrecursionlimit()
    if sys.version_info >= (3, 12) or limit <= _SAFE_DEPTH:
        yield
        return
    deepest = max(sum(1 for _ in traceback.walk_stack(frame)) for frame in sys._current_frames().values())
    sys.setrecursionlimit(min(limit, deepest + _SAFE_DEPTH))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
