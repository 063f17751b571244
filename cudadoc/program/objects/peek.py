"""Reads the user's objects without running any of their code: no properties, no `__getattr__`, no `isinstance`."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Mapping
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

import torch
from torch import Tensor

_MRO = vars(type)["__mro__"].__get__
_MEMBERS = vars(type)["__dict__"].__get__
_NAME = vars(type)["__name__"].__get__
_MODULE = vars(type)["__module__"].__get__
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
    """The module, name and own members of a class and each of its bases but `object`."""
    return [(module_of(base), _NAME(base), _MEMBERS(base)) for base in _MRO(kind)[:-1]]


def inherits(value: object, package: str, *names: str) -> bool:
    """Whether it derives from one of a library's classes, which need not be imported to ask."""
    return any(_NAME(base) in names and package_of(base) == package for base in _MRO(type(value)))


def attributes(value: object) -> dict[str, Any]:
    """The instance's own `__dict__`. Of one that is a subclass of dict, it is a plain copy."""
    for base in _MRO(type(value)):
        if (slot := _MEMBERS(base).get("__dict__")) is not None:
            found: Any = slot.__get__(value) if type(slot) in (GetSetDescriptorType, MemberDescriptorType) else None
            return found if type(found) is dict else dict(dict.items(found)) if is_a(found, dict) else {}
    return {}


def slots(value: object) -> dict[str, Any]:
    """What the instance holds in its `__slots__`."""
    found = {}
    for base in _MRO(type(value)):
        members = _MEMBERS(base)
        for name, slot in members.items() if "__slots__" in members else ():
            if type(slot) is MemberDescriptorType and slot.__objclass__ is base:
                with contextlib.suppress(AttributeError):  # it is empty
                    found[name] = slot.__get__(value)
    return found


def attribute(value: object, name: str) -> Any:
    """A stored attribute, a module's child or parameter, or a class's constant. None if it would take code."""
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


def evaluate(node: ast.AST, variables: Mapping[str, object]) -> Any:
    """The value of a constant, a name, `a.b`, `a["b"]` or a tensor's size. None for anything else."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return variables.get(name)
        case ast.Call(ast.Name("len"), [owner]):
            return _size(evaluate(owner, variables), 0)
        case ast.Call(ast.Attribute(owner, "size"), [ast.Constant(int(dim))]):
            return _size(evaluate(owner, variables), dim)
        case ast.Subscript(ast.Attribute(owner, "shape"), ast.Constant(int(dim))):
            return _size(evaluate(owner, variables), dim)
        case ast.Attribute(owner, name):
            return attribute(evaluate(owner, variables), name)
        case ast.Subscript(owner, ast.Constant(key)):
            return found.get(key) if type(found := evaluate(owner, variables)) is dict else None
    return None


def _size(tensor: object, dim: int) -> int | None:
    sizes = shape(tensor) or []
    return sizes[dim] if dim < len(sizes) else None
