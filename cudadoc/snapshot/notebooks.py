"""Tells which notebook a kernel serves, and whether saved state is that notebook's.

A name is not enough. Jupyter gives a renamed notebook's kernel the new name only at a restart, and the old one,
often Untitled.ipynb, goes to the next new notebook. The kernel's id, the cells' ids and the file's inode say more.
"""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path
from typing import Any

_CELL_ID = re.compile(rb'"id": ?"([\w-]{1,64})"')
_IDS_KEPT = 200


@dataclasses.dataclass(frozen=True)
class NotebookIdentity:
    folder: str  # that the kernel started in
    kernel: str | None  # the same after a restart
    name: str | None  # as the front end gave it
    name_is_current: bool = False  # VS Code starts a new kernel for a new name
    alone: bool = False  # Colab gives each notebook a machine
    path: str | None = None  # of its file, unless that has been renamed
    inode: int | None = None
    cell_ids: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, index: dict[str, Any]) -> NotebookIdentity | None:
        """Returns the notebook that saved a state. Format 1 does not say."""
        return cls(**index["notebook"]) if "notebook" in index else None

    def with_file(self) -> NotebookIdentity:
        """Adds the file that has the notebook's name now."""
        if self.name is None:
            return self
        path = Path(self.name) if Path(self.name).is_absolute() else Path(self.folder, Path(self.name).name)
        return dataclasses.replace(self, path=str(path), inode=_inode(path))

    def as_on_disk(self) -> NotebookIdentity:
        """Adds the ids of the cells in the file, or forgets a path that may be another notebook's by now."""
        if self.path is None or self._is_renamed():
            return dataclasses.replace(self, path=None)
        if self.inode is None:  # a file that has taken the name since is another notebook
            return self
        ids = [*self.cell_ids[-_IDS_KEPT:], *sorted(_ids_in(self.path))[:_IDS_KEPT]]
        return dataclasses.replace(self, inode=_inode(self.path), cell_ids=ids)

    def owns(self, saved: NotebookIdentity) -> bool:
        """Says whether this notebook, as it is on disk, is surely the one that saved a state."""
        is_same_file = self.inode is not None and self.inode == saved.inode
        if self.kernel and self.kernel == saved.kernel:
            is_still_there = saved.path and saved.inode is not None and _inode(saved.path) == saved.inode
            may_be_renamed = not (self.name_is_current or saved.name_is_current or is_still_there)
            return self.name == saved.name or is_same_file or may_be_renamed
        shares_cells = not set(self.cell_ids).isdisjoint(saved.cell_ids)
        if self.name is None and saved.name is None:
            return self.folder == saved.folder and (shares_cells or self.alone or not (self.kernel or saved.kernel))
        if self.path is None or self.path != saved.path:
            return is_same_file and shares_cells  # it was renamed or moved. A copy has the cells, but another inode
        if self.inode is None:  # its file is out of sight
            return shares_cells or self.name_is_current or self.alone
        if saved.inode is None or saved._is_renamed():
            return False
        return shares_cells or not saved.cell_ids or not _ids_in(self.path)

    def resembles(self, saved: NotebookIdentity) -> bool:
        """Says whether this notebook may be the one that saved a state, under a new name or in another kernel."""
        has_same_name = self.inode is None and self.name == saved.name
        return self.folder == saved.folder and (has_same_name or not set(self.cell_ids).isdisjoint(saved.cell_ids))

    def _is_renamed(self) -> bool:
        """Says whether the file has another name in its folder now. An editor that saves it may also replace it."""
        if self.path is None or self.inode in (None, _inode(self.path)):
            return False
        return self.inode in map(_inode, Path(self.path).parent.glob("*.ipynb"))


def _inode(path: str | Path) -> int | None:
    try:
        return Path(path).stat().st_ino
    except (OSError, ValueError):
        return None


def _ids_in(path: str) -> set[str]:
    try:
        return {found.decode() for found in _CELL_ID.findall(Path(path).read_bytes())}
    except (OSError, ValueError):
        return set()
