"""Reads and sets the states of the global random generators. Reading them draws nothing."""

import pickle
import random
import sys
import zlib

import torch

from .memory_blocks import bytes_of


def capture() -> bytes:
    numpy_random = getattr(sys.modules.get("numpy"), "random", None)  # NumPy 2 imports and seeds it at this first use
    legacy = numpy_random.get_state(legacy=False) if numpy_random else None
    if torch.cuda.is_initialized():
        gpu = bytes_of(torch.cuda.default_generators[torch.cuda.current_device()].get_state())
    else:
        gpu = str(torch.initial_seed()).encode()
    return pickle.dumps((random.getstate(), bytes_of(torch.get_rng_state()), legacy, zlib.crc32(gpu)), 5)


def apply(captured: bytes, gpu: torch.Generator) -> None:
    """Sets the captured states. `gpu` plays the GPU's generator and cannot give its numbers, so it is only seeded."""
    python, cpu, legacy, gpu_seed = pickle.loads(captured)
    random.setstate(python)
    torch.set_rng_state(torch.frombuffer(bytearray(cpu), dtype=torch.uint8))
    gpu.manual_seed(gpu_seed)
    if legacy and legacy["bit_generator"] == "MT19937":
        import numpy

        numpy.random.set_state(legacy)
