"""Notices native code that could change real files, where the system has no Landlock to stop it."""

import functools
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from ..imports import when_imported

# Packages whose native code writes no file, writes only through Python, or is redirected in `libraries`.
_KNOWN = """PIL _cffi_backend aiohttp backports brotli _brotli charset_normalizer contourpy cudadoc cuda cv2 frozenlist
functorch gmpy2 google h5py hf_xet kiwisolver llvmlite markupsafe matplotlib msgpack multidict multiprocess
_multiprocess numba numexpr numpy bottleneck optree orjson pandas propcache psutil pyarrow pydantic_core regex rpds
safetensors scipy sentencepiece simplejson skimage sklearn threadpoolctl tiktoken tokenizers torch torch_cluster
torch_scatter torch_sparse torchvision tornado triton wrapt xxhash yaml yarl zmq zstandard"""
_TRUSTED = frozenset(_KNOWN.split()) | sys.stdlib_module_names
# The calls in those packages that write past the redirection.
_UNCOVERED = {
    "cv2": ["FileStorage", "imwritemulti"],
    "pyarrow.dataset": ["write_dataset"],
    "sentencepiece": ["SentencePieceTrainer.train", "SentencePieceTrainer.Train"],
    "torchvision.io.image": ["write_file"],
}


def watch(on_unknown: Callable[[str], None]) -> None:
    """From now on, calls `on_unknown` with a library's name just before native code of it is loaded or called."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "import" and arguments[1] is not None:  # only an extension module comes with its file
            name = arguments[0]
        elif event == "ctypes.dlopen":
            name = _module_that_uses_ctypes()
        else:
            return
        package = name.partition(".")[0]
        if package not in _TRUSTED and not package.endswith("__mypyc"):  # mypyc's modules are compiled Python
            on_unknown("ctypes" if package == "__main__" else package)

    sys.addaudithook(audit)
    for module, names in _UNCOVERED.items():
        for name in names:
            when_imported(module, functools.partial(_replace, name, on_unknown))


def _module_that_uses_ctypes() -> str:
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_name != "<module>" and frame.f_globals.get("__name__") == "ctypes":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")) if frame else "ctypes"


def _replace(name: str, on_unknown: Callable[[str], None], module: ModuleType) -> None:
    owner_name, _, attribute = name.rpartition(".")
    owner = getattr(module, owner_name, None) if owner_name else module
    if hasattr(owner, attribute):
        setattr(owner, attribute, lambda *_, **__: on_unknown(f"{module.__name__}.{name}"))
