"""Reads the user's objects without running any of their code: no properties, no `__getattr__`, no `isinstance`."""

import ast
import contextlib
import operator
from collections.abc import Callable, Mapping
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

import torch
from torch import Tensor

_MRO = vars(type)["__mro__"].__get__
_MEMBERS = vars(type)["__dict__"].__get__
_NAME = vars(type)["__name__"].__get__
_MODULE = vars(type)["__module__"].__get__
_ARITHMETIC: dict[type, Any] = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
MODULE_STORES = ("_modules", "_parameters", "_buffers")


def is_a(value: object, *kinds: type) -> bool:
    return issubclass(type(value), kinds)


def class_name(value: object) -> str:
    return str(_NAME(type(value)))


def module_of(kind: type) -> str:
    try:
        module = _MODULE(kind)
    except AttributeError:  # some classes that C code makes have none
        return ""
    return module if type(module) is str else ""


def package_of(kind: type) -> str:
    return module_of(kind).partition(".")[0]


def lineage(kind: type) -> list[tuple[str, str, Mapping[str, Any]]]:
    """Lists the module, name and own members of a class and each of its bases but `object`."""
    return [(module_of(base), _NAME(base), _MEMBERS(base)) for base in _MRO(kind)[:-1]]


def inherits(value: object, package: str, *names: str) -> bool:
    """Says whether a value derives from one of a library's classes, which need not be imported to ask."""
    return any(_NAME(base) in names and package_of(base) == package for base in _MRO(type(value)))


def attributes(value: object) -> dict[str, Any]:
    """Returns an instance's own `__dict__`, or a plain copy if that is of a subclass of dict."""
    for base in _MRO(type(value)):
        if (slot := _MEMBERS(base).get("__dict__")) is not None:
            found: Any = slot.__get__(value) if type(slot) in (GetSetDescriptorType, MemberDescriptorType) else None
            return found if type(found) is dict else dict(dict.items(found)) if is_a(found, dict) else {}
    return {}


def slots(value: object) -> dict[str, Any]:
    """Returns what an instance holds in its `__slots__`."""
    found = {}
    for base in _MRO(type(value)):
        members = _MEMBERS(base)
        for name, slot in members.items() if "__slots__" in members else ():
            if type(slot) is MemberDescriptorType and slot.__objclass__ is base:
                with contextlib.suppress(AttributeError):  # it is empty
                    found[name] = slot.__get__(value)
    return found


def attribute(value: object, name: str) -> Any:
    """Returns a stored attribute, a module's child or parameter, or a class's constant. None if it would take code."""
    own = attributes(value)
    if name in own:
        return own[name]
    for store in MODULE_STORES if is_a(value, torch.nn.Module) else ():
        if is_a(own.get(store), dict) and (found := dict.get(own[store], name)) is not None:
            return found
    for base in _MRO(value if is_a(value, type) else type(value)):
        if name in _MEMBERS(base):
            return found if type(found := _MEMBERS(base)[name]) in (int, str) else None
    return None


def integer(value: object, name: str) -> int | None:
    return found if type(found := attribute(value, name)) is int else None


def shape(tensor: Any) -> list[int] | None:
    try:
        return list(Tensor.size(tensor)) if is_a(tensor, Tensor) else None
    except RuntimeError:  # a nested tensor
        return None


def address(tensor: Any) -> int | None:
    try:
        return Tensor.data_ptr(tensor) if is_a(tensor, Tensor) else None
    except RuntimeError:  # it has no storage
        return None


def is_number(value: object) -> bool:
    return type(value) in (int, float)


def length(value: Any) -> int | None:
    kinds: tuple[Any, ...] = (list, tuple, dict, str, set)
    for kind in kinds:
        if is_a(value, kind):
            return int(kind.__len__(value))
    sizes = value.shape if package_of(type(value)) == "numpy" and class_name(value) == "ndarray" else shape(value)
    return sizes[0] if sizes else None


def evaluate(node: ast.AST | None, variables: Any, read: Callable[[Any, str], Any] = attribute) -> Any:
    """Works out constants, names, attributes, items, sizes and sums. Returns None for what would take code."""

    def value_of(part: ast.AST) -> Any:
        return evaluate(part, variables, read)

    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return variables.get(name)
        case ast.UnaryOp(ast.USub(), operand):
            return -value if is_number(value := value_of(operand)) else None
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            first, second = value_of(left), value_of(right)
            return _ARITHMETIC[type(op)](first, second) if is_number(first) and is_number(second) else None
        case ast.Call(ast.Name("len"), [owner]):
            return length(value_of(owner))
        case ast.Call(ast.Attribute(owner, "size"), [dim]):
            return item(shape(value_of(owner)), value_of(dim))
        case ast.Attribute(owner, "shape"):
            return shape(value_of(owner))
        case ast.Attribute(owner, name):
            return read(value_of(owner), name)
        case ast.Subscript(owner, key):
            return item(value_of(owner), value_of(key))
    return None


def item(container: Any, key: object) -> Any:
    """Returns an element of a list, tuple or dict, or None if it has no such element."""
    if type(key) is int and type(container) in (list, tuple):
        return container[key] if -len(container) <= key < len(container) else None
    if not is_a(container, dict):
        container = attribute(container, "data")  # a UserDict, such as a tokenizer's result
    return dict.get(container, key) if is_a(container, dict) and type(key) in (str, int) else None
