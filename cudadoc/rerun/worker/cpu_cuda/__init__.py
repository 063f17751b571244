"""Lets code written for CUDA run unedited in a process that has no GPU.

Every tensor lives on the CPU, but a mark on its storage says which device the program believes it is on. That keeps
apart what a real GPU keeps apart: copies, random streams, autocast, and which bad index kills the context.
"""

from typing import Any

import torch

from . import api, redirect


def install(gpus: list[dict[str, Any]]) -> None:
    """Patches torch for good. `gpus` has the properties of each device that the notebook had."""
    api.run_compiled_code_eagerly()
    if gpus:
        api.answer_for(gpus)
        api.keep_off_the_gpu()
        redirect.install()


def set_switches(switches: dict[str, Any]) -> None:
    """Sets the default dtype, grad mode and default device that a snapshot noted."""
    if switches:
        torch.set_default_dtype(getattr(torch, switches["dtype"]))
        torch.set_grad_enabled(switches["grad"])
        if switches["device"] != "cpu":
            torch.set_default_device(switches["device"])
