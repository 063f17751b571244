"""Gets a kernel's name out of a C++ signature, mangled or not."""

from __future__ import annotations

import re

_MANGLED = re.compile(r"\b_Z[A-Z0-9]\w+")
# Literals (Li128E) and back references (S0_, T1_) hold digits that are not the length of a name.
_MANGLED_PART = re.compile(r"L[a-z]n?[0-9]+E|[STE][0-9A-Z]?_|([1-9][0-9]{0,2})|.")
_WORD = re.compile(r"[A-Za-z_]\w*")
_NOT_A_NAME = re.compile(r"\(anonymous namespace\)|\[with .*|__launch_bounds__\([^()]{0,40}\)")
_NAMELESS = {"operator", "lambda", "auto", "void", "unknown", "block", "thread"}  # the last two if a line is garbled
_LONGEST_NAME = 160
# These launch a functor, so the name that tells operators apart is among their template arguments.
_LAUNCHER = re.compile(r"(\w*elementwise_kernel|kernelPointwiseApply[0-9]|reduce_kernel|gpu_kernel\w*)")
_WORKER = re.compile(r"(?i)kernel|functor")


def names(signature: str) -> list[str]:
    """Every identifier in a signature, in order."""
    return _WORD.findall(_MANGLED.sub(lambda symbol: " ".join(_demangle(symbol[0])[1]), signature))


def kernel_name(signature: str) -> str | None:
    """The function's own name, without namespaces, templates or arguments. A lambda has none."""
    mangled = _MANGLED.search(signature)
    name = _demangle(mangled[0])[0] if mangled else _declared_name(signature)
    if name and _LAUNCHER.fullmatch(name):
        name = next((word for word in names(signature) if _WORKER.search(word) and not _LAUNCHER.fullmatch(word)), name)
    return name and name[:_LONGEST_NAME]


def _declared_name(signature: str) -> str | None:
    outside, depth = [], 0
    for part in re.split(r"(->|[<>(])", _NOT_A_NAME.sub("", signature)):
        if part == "(" and not depth:
            break
        if part in ("<", ">"):
            depth = max(depth + (1 if part == "<" else -1), 0)
        elif not depth:
            outside.append(part)
    return next((word for word in reversed(_WORD.findall(" ".join(outside))) if word not in _NAMELESS), None)


def _demangle(symbol: str) -> tuple[str | None, list[str]]:
    """The function's name and all identifiers. The Itanium ABI writes each after its length, outermost first."""
    found: list[str] = []
    name, in_name, position = None, True, 2
    while part := _MANGLED_PART.match(symbol, position):
        position = part.end()
        if part[1]:
            found.append(symbol[position : position + int(part[1])])
            position += int(part[1])
            if in_name:
                name, in_name = found[-1], symbol.startswith("_ZN")
        elif found:
            in_name = False
    return name or None, found
