"""A notebook's variables: copied before each cell, saved at a failure, and restored after a restart."""

import os
import time
from collections.abc import Mapping
from typing import Any

import torch
from IPython.core.getipython import get_ipython

from ..explain.origin import weights
from ..program.source.cell import Cell
from ..snapshot import SavedState, Snapshot, Snapshotter, randomness, state_files
from ..snapshot.restore import Restorer
from ..snapshot.saved import Keeping
from ..snapshot.state_files import NotebookIdentity
from ..support import faults, home, memory, torch_internals
from .options import CudaDoc


class NotebookState:
    def __init__(self, shell: Any, options: CudaDoc) -> None:
        self._namespace, self._hidden, self._options = shell.user_ns, shell.user_ns_hidden, options
        self._notebook = _notebook_of(shell)
        self.key = home.key_of(self._notebook.path or self._notebook.folder)  # the same after a restart
        self._snapshotter = Snapshotter(self._namespace, self._hidden)
        self._restorer = Restorer(shell.user_ns, self._notebook)
        self._taken: tuple[Snapshot, Cell] | None = None
        self._saved: SavedState | None = None
        self._seconds, self._longest = 0.0, 0.0
        with faults.may_fail("removing the scratch files of earlier kernels"):
            state_files.sweep(home.root() / "scratch")

    def close(self) -> None:
        """Gives up the snapshot and the copies of GPU memory."""
        self._catch_up()
        if self._taken:
            self._taken[0].release()
        self._taken = None
        self._snapshotter.mirror.clear()

    def before_cell(self, cell: Cell, guarded: bool) -> None:
        """Takes the snapshot, if the cell needs one. The GPU must be usable. An interrupt passes through."""
        self._catch_up()
        options, began = self._options, time.monotonic()
        if cell.id:
            self._notebook.cell_ids.add(cell.id)
        if not options.snapshot or not (guarded or torch.backends.cuda.is_built()):
            self.close()
            return
        try:
            cell.random_state = randomness.capture()
            if self._snapshotter.can_use_gpu(cell):
                self._taken = self._snapshotter.take(cell, options.snapshot_mb, options.snapshot_seconds), cell
        finally:
            self._longest = max(self._longest, time.monotonic() - began)
            self._seconds += time.monotonic() - began

    def after_cell(self, lost: bool) -> None:
        self._catch_up()
        if lost:
            self.close()
        elif self._taken:
            self._taken[0].release()
            self._snapshotter.mirror.sweep()

    def save(self, cell: Cell | None, lost: bool) -> SavedState | None:
        """Starts to write the state from before `cell`, which has just failed, and does not wait for it."""
        if cell is None or self._taken is None:
            return None
        self._catch_up()
        snapshot, taken_before = self._taken
        variables = self._snapshotter.variables()
        facts = {
            "notebook": self._notebook.facts(),
            "cell": taken_before.count,
            "is failing cell": taken_before is cell,
            "code": next(iter(taken_before.lines[taken_before.body_start :]), "").strip()[:200],
            "created": [name for name in variables if name not in snapshot.identities and not name.startswith("_")],
            "unprotected": lost and not (self._options.protect and self._options.record),
        }
        keeping = Keeping(self._notebook, self._options.saved_mb * memory.MB, lost, facts)
        self._saved = SavedState(snapshot, self._snapshotter.variables, self._snapshotter.mirror, keeping)
        return self._saved

    def take_at_stop(self, roots: Mapping[str, object]) -> SavedState | None:
        """Saves `roots` as they are at a stop, for a replay. Call it on the main thread, after `save`."""
        return self._save_roots(roots, self._snapshotter)

    def take_for_scan(self, roots: Mapping[str, object]) -> SavedState | None:
        """Saves `roots` as they are now, with copies of its own, since a running cell needs the mirror."""
        return self._save_roots(roots, Snapshotter(self._namespace, self._hidden))

    def _save_roots(self, roots: Mapping[str, object], snapshotter: Snapshotter) -> SavedState | None:
        options = self._options
        if not options.snapshot:
            return None
        self._catch_up()
        snapshot = snapshotter.take_roots(roots, options.snapshot_mb, options.snapshot_seconds)
        held = dict(roots)
        try:
            saved = SavedState(snapshot, lambda: snapshotter.variables() | held, snapshotter.mirror, lender=self._saved)
            saved.catch_up()
        finally:
            held.clear()
            snapshot.release()
        return saved

    def restore(self, names: list[str], overwrite: bool, earlier: bool = False) -> str:
        """Restores variables, and returns what to tell the user."""
        told = self._restorer.restore(names, overwrite, earlier)
        self._snapshotter.used.update(restored := self._restorer.restored)
        with faults.may_fail("looking for NaN"), torch_internals.DisableTorchFunction():
            if bad := weights.non_finite_in(restored, self._namespace, alive=True):
                told += f"\nThese weights already held NaN or inf: {', '.join(bad)}. Load a checkpoint or start anew."
        return told

    def describe(self) -> list[str]:
        """Returns the sentences about snapshots and saved state that `%cudadoc` shows."""
        mirror = self._snapshotter.mirror
        size, limit = memory.amount(mirror.size), memory.amount(mirror.limit(self._options.snapshot_mb))
        spent = f"Copying variables before cells has taken {self._seconds:.1f} s, and at most {self._longest:.1f} s."
        problem = self._saved.problem if self._saved and self._saved.wait(0) else None
        offer = self._restorer.offer()
        return list(filter(None, [f"Copies of GPU tensors take {size}, of {limit} allowed. {spent}", problem, offer]))

    def _catch_up(self) -> None:
        if self._saved:
            self._saved.catch_up()


def _notebook_of(shell: Any) -> NotebookIdentity:
    folder = str(getattr(shell, "starting_dir", None) or os.getcwd())
    application = getattr(getattr(shell, "kernel", None), "parent", None)
    kernel = os.path.basename(getattr(application, "connection_file", "")) or None
    in_vs_code = type(name := shell.user_ns.get("__vsc_ipynb_file__")) is str
    name = name if in_vs_code else os.environ.get("JPY_SESSION_NAME")
    return NotebookIdentity(folder, kernel, name or None, name_is_current=in_vs_code, alone=in_colab())


def in_colab() -> bool:
    """Says whether this is Colab, by the shell's class: Kaggle's image has Colab's package and variables too."""
    return any(kind.__module__.startswith("google.colab") for kind in type(get_ipython()).__mro__)
