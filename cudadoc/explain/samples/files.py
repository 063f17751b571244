"""Observes which files a sample opens, and says which of them holds the bad value."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from ...program.objects.peek import is_a
from ...program.source import frames, libraries
from ...sandbox.variables import NOTEBOOK_TMPDIR
from ...support import faults
from .fields import is_image
from .likeness import Likeness
from .source import Source

_TEXT = (".txt", ".json", ".xml", ".csv", ".tsv", ".yaml", ".yml", ".cls")
_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d+)?(?![\w.])")
_MAX_TEXT_BYTES = 2**20
_MAX_ARRAY_BYTES = 2**28
_IN_TEXT = 0.01  # a number in a text is weaker evidence than an array that looks like the field
_MAX_FILES = 8
_CODE = (".py", ".pyc", ".so", ".ipynb")
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", os.path.join(sys.prefix, "lib", ""))
_MACHINERY = ("importlib._bootstrap", "_frozen_importlib", "importlib.metadata", "linecache")
# These call the function that the user's code named.
_STAND_INS = (
    *("cudadoc.sandbox.files", "cudadoc.sandbox.libraries", "cudadoc.sandbox.patching"),
    *("cudadoc.rerun.worker.cpu_cuda", "cudadoc.program.adapters", __name__),
)

_noted: list[list[str]] = []  # the paths of the read in progress


@contextlib.contextmanager
def noting() -> Iterator[list[str]]:
    """The list is filled when the block ends. The audit hook stays, so this is only for a fork or a replay."""
    _add_audit_hook()
    opencv: Any = sys.modules.get("cv2")
    read: Any = getattr(opencv, "imread", None)

    def noting_read(filename: Any, *args: Any, **kwargs: Any) -> Any:
        """OpenCV opens files in C, and has no Python function in which the path could be seen."""
        note(filename, sys._getframe(1))
        return read(filename, *args, **kwargs)

    opened: list[str] = []
    _noted.append([])
    if read:
        opencv.imread = noting_read
    try:
        yield opened
    finally:
        if read:
            opencv.imread = read
        paths = dict.fromkeys(map(os.path.abspath, _noted.pop()))
        data = list(filter(_is_data, paths))
        opened += [path.removeprefix(os.path.join(os.getcwd(), "")) for path in data[:_MAX_FILES]]


def note(path: object, opener: FrameType) -> None:
    """Notes a file that the code in this frame opens, if that is part of reading the sample."""
    if _noted and is_a(path, str, os.PathLike) and _is_for_the_sample(opener):
        _noted[-1].append(os.fsdecode(path))  # type: ignore[arg-type]


def _is_for_the_sample(frame: FrameType | None) -> bool:
    """Says whether the calls lead back to a `Source`, by way of neither an import nor any other work of cudadoc's."""
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_MACHINERY):
            return False
        if frames.is_own(frame.f_code) and not module.startswith(_STAND_INS):
            return module == Source.__module__
        frame = frame.f_back
    return True  # it is a thread that the dataset started


def _is_data(path: str) -> bool:
    is_scratch = NOTEBOOK_TMPDIR in os.environ and Path(path).is_relative_to(Path(os.environ["TMPDIR"]).parent)
    is_other = is_scratch or path.endswith(_CODE) or path.startswith(_SYSTEM) or libraries.holds(path)
    return not is_other and os.path.isfile(path)


@functools.cache
def _add_audit_hook() -> None:
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _noted and not arguments[2] & (os.O_WRONLY | os.O_TRUNC):
            note(arguments[0], sys._getframe(1))

    sys.addaudithook(audit)


def holder(files: list[str], likeness: Likeness) -> str | None:
    """None unless one file stands out."""
    scores = sorted(((_score(file, likeness), file) for file in files), reverse=True)
    if not scores or not scores[0][0] or (len(scores) > 1 and scores[0][0] == scores[1][0]):
        return None
    return scores[0][1]


def _score(file: str, likeness: Likeness) -> float:
    with faults.may_fail("reading a sample's file"):
        size = os.path.getsize(file)
        if not file.lower().endswith(_TEXT):
            content = _array_in(file) if size <= _MAX_ARRAY_BYTES else None
            return likeness.of(content) if likeness.is_spatial or not is_image(content) else 0
        if size <= _MAX_TEXT_BYTES:
            numbers = _NUMBER.findall(Path(file).read_text(encoding="utf-8", errors="replace"))
            return _IN_TEXT if likeness.has_bad_value(torch.tensor([float(number) for number in numbers])) else 0
    return 0


def _array_in(file: str) -> Any:
    """Of the libraries for medical and other formats, only one that the program itself has loaded is used."""
    name, modules = file.lower(), sys.modules
    if name.endswith((".npy", ".npz")):
        return modules["numpy"].load(file)
    if name.endswith((".pt", ".pth")):
        return torch.load(file, map_location="cpu", weights_only=True)
    if name.endswith((".nii", ".nii.gz")) and "nibabel" in modules:
        return modules["nibabel"].load(file).get_fdata()
    if name.endswith((".nii", ".nii.gz", ".mha", ".nrrd")) and "SimpleITK" in modules:
        return modules["SimpleITK"].GetArrayFromImage(modules["SimpleITK"].ReadImage(file))
    if name.endswith((".tif", ".tiff")) and "tifffile" in modules:
        return modules["tifffile"].imread(file)
    return image_in(file)


def image_in(file: str) -> Any:
    """Raises if it is no image, or if Pillow is not installed."""
    from PIL import Image

    return Image.open(file)
