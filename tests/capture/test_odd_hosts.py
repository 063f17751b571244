"""Long assertion texts, and a torch that lacks a private name."""

import os
import sys
import threading

import pytest
import torch
import torch.nn.functional as F

from cudadoc.capture import context, pinned, runtime
from cudadoc.capture.watcher import Watcher
from cudadoc.support import torch_internals
from tests.capture.forks import on_gpu
from tests.capture.watching import zeros


@pytest.mark.colab
@pytest.mark.simulated
@pytest.mark.parametrize("asker", ["pinning", "ring", "capture"])
@on_gpu(SIMCUDA_LAG=10**9)
def test_a_long_assertion_text_does_not_hang_a_query(asker):
    """As in ipykernel, a Python thread drains descriptor 2, so it needs the GIL."""
    import faulthandler

    faulthandler.dump_traceback_later(60, exit=True, file=sys.stdout)
    holder, watcher = pinned.PinnedHolder(), Watcher("test")
    reading, writing = os.pipe()  # of 64 KiB, since it comes after the watcher
    os.dup2(writing, 2)
    sys.stderr = sys.stdout
    drained = []
    threading.Thread(target=lambda: drained.extend(iter(lambda: os.read(reading, 2**16), b"")), daemon=True).start()
    torch.zeros(1).pin_memory()
    table, many, side = zeros(50, 768), zeros(16_000, dtype=torch.int64), torch.cuda.Stream()
    F.embedding(many[:1000] + 50, table)

    if asker == "pinning":
        holder.tidy()
    elif asker == "ring":
        with pytest.raises(RuntimeError, match="device-side assert"):  # once the end of a segment has noticed it
            for _ in range(200):
                table[0].gather(0, many)
    else:
        torch.cuda.set_stream(side)
    assert watcher.verdict(context.failure()).evidence.finding.bad_count == 1000
    assert sum(map(len, drained)) > 2**17


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can resize a pipe")
@on_gpu
def test_the_pipe_behind_stderr_is_enlarged():
    import fcntl

    os.dup2(os.pipe()[1], 2)
    runtime.enlarge_stderr_pipe()
    assert fcntl.fcntl(2, fcntl.F_GETPIPE_SZ) == 2**20


def _without(path):
    """Imports cudadoc afresh, as on a torch that lacks this name."""
    import pkgutil

    def resolve(name, original=pkgutil.resolve_name):
        if path in (name, "all") and name in known:
            raise AttributeError(name)
        return original(name)

    known = set(torch_internals.NAMES)
    for name in [name for name in sys.modules if name.partition(".")[0] == "cudadoc"]:
        del sys.modules[name]
    pkgutil.resolve_name = resolve


def _names_in_use():
    import inspect
    from pathlib import Path

    folder = Path(inspect.getfile(context)).parent
    source = "".join(
        file.read_text() for file in folder.rglob("*.py") if file.parent.name not in ("compiled", "native")
    )
    bound = [line.split('"') for line in inspect.getsource(torch_internals).splitlines() if " = _find(" in line]
    names = [parts[1] for parts in bound if parts[0].split()[0] in source]
    assert len(names) > 15
    return names


# Without one of these no operator can be intercepted safely, and cudadoc says so.
NEEDED = ("DispatchKey", "_dispatch_keyset_full_after", "_dispatch_has_kernel", "eval_frame")


@pytest.mark.parametrize("path", [*_names_in_use(), "all"])
@on_gpu
def test_a_lacking_private_name_costs_at_most_its_feature(path):
    _without(path)
    from cudadoc.capture.watcher import Watcher
    from cudadoc.explain import diagnose

    watcher, labels = Watcher("test"), torch.tensor([0, 1], device="cuda")
    for protect in (False, True):
        watcher.switch(record=True, guard=False, protect=protect)
        table = zeros(2, 2, requires_grad=True)
        F.cross_entropy(F.embedding(labels, table) + F.one_hot(labels, 2), labels).backward()
        assert table.grad.sign().tolist() == [[-1, 1], [1, -1]]
        torch.zeros(1).pin_memory()
        watcher.all_well()
    if watcher.unsupported:
        assert path == "all" or any(name in path for name in NEEDED)
        assert "cannot be intercepted" in watcher.describe()[-1]
    else:
        with pytest.raises(RuntimeError, match="cudadoc stopped"):
            F.one_hot(labels, 1)
        assert diagnose.alive(watcher, None)[0].report.finding.bad_values == [1]
    watcher.close()
