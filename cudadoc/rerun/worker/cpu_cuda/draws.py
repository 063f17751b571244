"""The generator for draws that were meant for the GPU. Taken from the CPU's, they would change the next shuffle."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch

DRAWING = re.compile(
    "rand|dropout|normal_?$|uniform|bernoulli|multinomial|poisson$|exponential_|geometric_|cauchy_|_standard_gamma"
    "|dirichlet|binomial|rrelu|gumbel|attention|lstm|gru|rnn_|fractional"
)
generator = torch.Generator()
drew = False  # from this generator


def on_gpu(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a torch function with this generator in place of the CPU's."""
    global drew
    default = torch.default_generator
    cpu, before = default.get_state(), generator.get_state()
    default.set_state(before)
    try:
        return function(*args, **kwargs)
    finally:
        generator.set_state(after := default.get_state())
        default.set_state(cpu)
        drew = drew or not torch.equal(before, after)
