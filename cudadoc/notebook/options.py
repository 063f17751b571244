"""What `%config CudaDoc.NAME = ...` sets. Each option takes effect at once."""

from traitlets import Bool, Enum, Float, List
from traitlets.config import Configurable


class CudaDoc(Configurable):
    record = Bool(True, help="Look at risky GPU calls. False turns protection off too.").tag(config=True)
    protect = Bool(True, help="Stop a call that would kill the GPU, before it is launched.").tag(config=True)
    native = Bool(True, help="Compile a faster check once that pays, if there is a C++ compiler.").tag(config=True)
    guard = Bool(False, help="Check each risky call before it is launched, as %%cudadebug does.").tag(config=True)
    auto_replay = Bool(True, help="Replay a failing cell on CPU unasked, if it was short.").tag(config=True)
    auto_replay_seconds = Float(10, min=0, help="The longest cell that counts as short.").tag(config=True)
    snapshot = Bool(True, help="Copy what a cell can reach before it runs, for replay and restore.").tag(config=True)
    snapshot_seconds = Float(5, min=0, help="The most time to spend on copies before a cell.").tag(config=True)
    snapshot_mb = Float(
        None, min=0, allow_none=True, help="The most memory for copies. None is a quarter of what is available."
    ).tag(config=True)
    replay_seconds = Float(600, min=0, help="The most time that a replay or a scan may take.").tag(config=True)
    replay_mb = Float(
        None, min=0, allow_none=True, help="The most memory for a replay. None is nearly all that is available."
    ).tag(config=True)
    replay_allow = List(Enum(["network", "programs"]), help="What a replay may use.").tag(config=True)
    saved_mb = Float(8000, min=0, help="The most disk space for the saved state of all notebooks.").tag(config=True)
