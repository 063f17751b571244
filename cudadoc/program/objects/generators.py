"""Random generators: which objects are, and how to set one back."""

import functools
import random
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from .peek import inherits, is_a


def global_generators() -> list[Any]:
    """Lists those of Python, torch and NumPy on the CPU. A module stands for the generator behind its functions."""
    return list(filter(None, [random, torch.default_generator, sys.modules.get("numpy.random")]))


def is_generator(value: object) -> bool:
    is_pythons = is_a(value, random.Random) and not is_a(value, random.SystemRandom)
    return is_pythons or _is_torchs(value) or inherits(value, "numpy", "RandomState", "Generator")


def setter(generator: Any) -> Callable[[], object]:
    """Returns a function that sets a generator back to its present state."""
    if hasattr(generator, "bit_generator") and not is_a(generator, ModuleType):
        return functools.partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return functools.partial(generator.setstate, generator.getstate())
    options = {} if _is_torchs(generator) else {"legacy": False}  # NumPy's older form fits only MT19937
    return functools.partial(generator.set_state, generator.get_state(**options))


def _is_torchs(value: object) -> bool:
    return inherits(value, "torch", "Generator")  # in a replay, `torch.Generator` is only a subclass of it
