"""A notebook's variables, copied before each cell: after a failure, nothing can be read from the GPU.

Before a cell, running none of the variables' code:
    take              chooses what is copied, and fills in the Snapshot of `references`
    pickler           turns objects into bytes, with `kinds` and `reducers`, and leaves out memory and late data
    mirror            keeps host copies of GPU memory from cell to cell
    digest            sums up the host data that is not copied, to tell later whether it has changed
After a failure, in a forked process:
    saved             writes the snapshot to an `archive`, among the `state_files`
    late              adds the late data: what was too large to copy, or needs its own hooks
For a replay or a restore:
    loading, rebuild  read it back, with the user's modules from where `imports` finds them
    plan              decides what is handed over, and `restore` does so
"""

from .archive import StateError, Stopped
from .references import Snapshot
from .saved import SavedState
from .take import Snapshotter

__all__ = ["SavedState", "Snapshot", "Snapshotter", "StateError", "Stopped"]
