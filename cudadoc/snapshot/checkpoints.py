"""What the failing cell left on disk: the way back to training that was done inside it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import torch

from ..program.adapters import adapt, lightning, transformers
from ..program.objects.peek import inherits, is_a
from ..support import torch_internals

_FILES_KEPT = 100


class SavedFiles:
    """Notes the files that `torch.save` writes. It stands behind that function, so imported names for it count too."""

    def __init__(self) -> None:
        self.paths: dict[str, None] = {}  # the newest is last
        self._open = torch_internals.open_saved_file
        if self._open:
            setattr(torch.serialization, self._open.__name__, self._note_and_open)

    def close(self) -> None:
        if self._open and getattr(torch.serialization, self._open.__name__) == self._note_and_open:
            setattr(torch.serialization, self._open.__name__, self._open)

    def _note_and_open(self, target: Any) -> Any:
        __tracebackhide__ = True
        opened = self._open(target)
        name = target if is_a(target, str, PurePath) else getattr(target, "name", None) if _is_file(target) else None
        if is_a(name, str, PurePath):
            path = os.path.abspath(str(name))
            self.paths = dict.fromkeys([*[each for each in self.paths if each != path][-_FILES_KEPT:], path])
        return opened


def _is_file(target: object) -> bool:
    return type(target).__module__ == "_io"


def trainers(variables: Mapping[str, Any]) -> list[list[str]]:
    """Lists the variable, library and checkpoint folder of each Trainer."""
    return [
        [name, "transformers" if inherits(value, "transformers", "Trainer") else "lightning", os.path.abspath(folder)]
        for name, value in variables.items()
        if not name.startswith("_")
        for folder in adapt(value).checkpoint_folders()
        if is_a(folder, str, PurePath)
    ]


def resume_hint(name: str, library: str, folder: str) -> str | None:
    """Words the call that resumes a Trainer from the newest checkpoint in its folder."""
    calls = (transformers if library == "transformers" else lightning).resuming_calls(Path(folder))
    newest = max(calls, key=lambda path: (path.stat().st_mtime_ns, len(path.name), path.name), default=None)
    return f"To go on from the newest checkpoint: {name}.{calls[newest]}" if newest else None
