"""Sorts classes by how their objects can be read without running code that might change them."""

import collections
import copyreg
import enum
import functools
import io
import struct
import threading
import types
import weakref
from typing import Any, Literal, NamedTuple

import torch

from ..program.adapters import accelerate, pandas
from ..program.objects.peek import lineage

SaveMethod = Literal[
    "plain",  # its attributes and elements are all of its state
    "attributes_or_hooks",  # the same, unless it holds something that cannot be read: then it needs its pickling hooks
    "hooks_only",  # only its own pickling hooks can save it
    "value",  # immutable, and its recipe is known only to read
    "holder",  # its recipe is known only to read, and lists other objects
    "stateful",  # its recipe is known only to read, and copies out its own state
    "code",  # a class, a function or a Python module
    "tensor",
    "array",
    "table",  # from pandas
    "enum",
    "file",
    "special",  # `reducers.of_special` knows it
    "inert",  # a tracker or a display, which a replay does without
    "unsavable",
]


class ClassTraits(NamedTuple):
    method: SaveMethod
    base: Any = object  # its nearest class that is written in C
    has_slots: bool = False


_INERT = ["clearml", "comet_ml", "comm", "ipywidgets", "mlflow", "neptune", "tensorboard", "tensorboardX", "wandb"]
_INERT += ["torch.utils.tensorboard.writer", "IPython.core.display_functions"]
# These would pickle, but as a number of a file, process or thread that means something else to the next process.
_BOUND_TO_PROCESS = ["asyncio", "concurrent", "multiprocessing", "selectors", "socket", "subprocess", "tempfile", "zmq"]
_BOUND_TO_PROCESS += ["ipykernel", "vllm"]  # vLLM unmaps its weights while it sleeps, and reading them is then fatal

# By package, the classes whose recipes were read and found harmless. A subclass counts if it is from the same package.
_KNOWN: dict[SaveMethod, dict[str, tuple[str, ...]]] = {
    "value": {
        "builtins": (
            *("complex", "range", "ellipsis", "NotImplementedType", "code", "method_descriptor", "wrapper_descriptor"),
            *("getset_descriptor", "member_descriptor"),
        ),
        "collections": ("_tuplegetter",),
        "_collections": ("_tuplegetter",),
        "dataclasses": ("_FIELD_BASE",),
        "datetime": ("date", "time", "timedelta", "timezone"),
        "decimal": ("Decimal",),
        "fractions": ("Fraction",),
        "logging": ("Logger",),
        "numpy": ("number", "bool", "bool_", "character", "datetime64", "dtype", "ufunc", "_ArrayFunctionDispatcher"),
        "operator": ("attrgetter", "itemgetter", "methodcaller"),
        "pandas": pandas.IMMUTABLE_VALUES,
        "pathlib": ("PurePath",),
        "pyarrow": ("Array", "ChunkedArray", "Table", "RecordBatch", "Buffer", "DataType", "Field", "Schema"),
        "re": ("Pattern",),
        "torch": ("Size", "device", "dtype", "layout", "memory_format", "qscheme"),
        "types": ("GenericAlias", "UnionType"),
        "typing": ("_Final", "TypeVar", "Union"),
    },
    "holder": {
        "builtins": (
            *("builtin_function_or_method", "method", "property", "classmethod", "staticmethod", "slice"),
            *("list_iterator", "tuple_iterator", "range_iterator"),
        ),
        "functools": ("partial",),
        "pandas": pandas.ARRAY_WRAPPERS,
        "types": ("SimpleNamespace",),
    },
    "stateful": {
        "_io": ("BytesIO",),
        "array": ("array",),
        "builtins": ("bytearray",),
        "numpy": ("BitGenerator", "Generator", "RandomState", "SeedSequence"),
        "random": ("Random",),
    },
}
FRESH = {type(threading.Lock()): ("threading", "Lock"), type(threading.RLock()): ("threading", "RLock")}
FRESH |= {torch.cuda.Stream: ("torch.cuda", "Stream"), torch.cuda.Event: ("torch.cuda", "Event")}
CACHED_FUNCTION = type(functools.cache(len))
_SPECIAL = (*FRESH, CACHED_FUNCTION, types.CellType, types.MappingProxyType, weakref.ref, *weakref.ProxyTypes)
_SPECIAL += (torch.Generator,)
_SPECIAL_BASES = (("torch", "OptimizedModule"), ("IPython", "InteractiveShell"))
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
BASES = (object, dict, collections.OrderedDict, collections.defaultdict, list, set, collections.deque)
IMMUTABLE_BASES = (tuple, frozenset, int, float, str, bytes)
_HOOKS = frozenset({"__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__", "__new__"})
# Their own __getstate__ drops attributes or refuses, and their attributes are all there is to them.
_ALWAYS_PLAIN = (torch.nn.Module, torch.optim.Optimizer, torch.amp.GradScaler, torch.utils.data.DataLoader)
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9

_judged: dict[int, tuple[weakref.ref[type], ClassTraits]] = {}  # by id(). Weak, since a class can hold GPU tensors


def traits_of(cls: type) -> ClassTraits:
    """Says how the objects of a class are saved. Each class is judged once."""
    if (known := _judged.get(key := id(cls))) is None:
        known = _judged[key] = weakref.ref(cls, lambda _: _judged.pop(key, None)), _judge(cls)
    return known[1]


def _judge(cls: type) -> ClassTraits:
    if issubclass(cls, (type, types.FunctionType, types.ModuleType)):
        return ClassTraits("code")
    if issubclass(cls, torch.Tensor):
        return ClassTraits("tensor")
    if issubclass(cls, enum.Enum):
        return ClassTraits("enum")
    if cls is object:
        return ClassTraits("plain")
    if method := _by_name(cls):
        return ClassTraits(method)
    family = lineage(cls)
    base = _native_base(cls)
    hooks = [(module, _HOOKS & own.keys()) for module, _, own in family if module not in ("builtins", "collections")]
    if base not in (*BASES, *IMMUTABLE_BASES):
        has_recipe = cls in copyreg.dispatch_table or any((_HOOKS - {"__new__"}) & own.keys() for _, _, own in family)
        is_record = issubclass(cls, tuple) and "n_fields" in family[0][2]  # such as the result of `topk`
        return ClassTraits("holder" if is_record else "hooks_only" if has_recipe else "unsavable", base)
    libraries = set().union(*(found for module, found in hooks if module != "__main__"))
    method = "attributes_or_hooks"
    if base is not object or pandas.is_dtype(*family[0][:2]) or accelerate.refuses_needlessly(*family[0][:2]):
        method = "plain"
    elif cls in copyreg.dispatch_table or libraries - {"__getstate__"}:
        method = "hooks_only"
    elif issubclass(cls, _ALWAYS_PLAIN) or not any(found for _, found in hooks):
        method = "plain"
    elif libraries and any("__del__" in own for _, _, own in family):  # it may keep a handle as a plain number
        method = "hooks_only"
    return ClassTraits(method, base, any("__slots__" in own for _, _, own in family))


def _by_name(cls: type) -> SaveMethod | None:
    family = lineage(cls)
    module, name, _ = family[0]
    package = module.partition(".")[0]
    if cls in _SPECIAL or any((home.partition(".")[0], base) in _SPECIAL_BASES for home, base, _ in family):
        return "special"
    if cls in _FILES:
        return "file"
    if (module, name) in (("numpy", "ndarray"), ("numpy", "memmap")):
        return "array"
    if name in ("cython_function_or_method", "fused_cython_function"):  # the recipe is its name
        return "value"
    if pandas.is_table_class(module, name):
        return "table"
    names = {base for home, base, _ in family if home.partition(".")[0] == package}
    for method, packages in _KNOWN.items():
        if not names.isdisjoint(packages.get(package, ())):
            return method
    for home, _, _ in family:
        if f"{home}.".startswith(tuple(f"{each}." for each in _INERT)):
            return "inert"
        if f"{home}.".startswith(tuple(f"{each}." for each in _BOUND_TO_PROCESS)):
            return "unsavable"
    return "unsavable" if issubclass(cls, (threading.Thread, torch.UntypedStorage, torch.TypedStorage)) else None


def _native_base(cls: Any) -> Any:
    """Returns the nearest base that is written in C, and so may keep state that no attribute shows."""
    while cls.__flags__ & _HEAP_TYPE and type(vars(cls).get("__new__")) is not types.BuiltinFunctionType:
        if cls.__flags__ & _IMMUTABLE_TYPE:  # from Python 3.12, defaultdict and its like are heap types too
            break
        slots = sum(type(member) is types.MemberDescriptorType for member in vars(cls).values())
        if cls.__basicsize__ > cls.__base__.__basicsize__ + struct.calcsize("P") * (slots + 2):
            break
        cls = cls.__base__
    return cls
