import os
import subprocess
import sys
import textwrap

import pytest

from cudadoc.sandbox.outside import NOTEBOOK_TMPDIR

# What a system may lack, as the numbers of the calls that then fail with ENOSYS, on x86-64 and on ARM64.
LACKING = """
import ctypes, os, struct
for call in {lacking}:
    number = dict(landlock=(444, 444), listener=(317, 277), unshare=(272, 97))[call][os.uname().machine != "x86_64"]
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50000 | 38), (6, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    assert not ctypes.CDLL(None).prctl(38, *map(ctypes.c_long, (1, 0, 0, 0)))
    assert not ctypes.CDLL(None).prctl(22, ctypes.c_long(2), struct.pack("HP", 4, ctypes.addressof(code)), 0, 0)
    del number, steps, code
"""
PRELUDE = """
import contextlib, os, pathlib, sys, types
from cudadoc import sandbox
if not {backstops}:
    sandbox.confine = lambda _: False
    sandbox.sys = types.SimpleNamespace(platform="darwin")
box = sandbox.install(pathlib.Path(sys.argv[1]), {allow})
Path = pathlib.Path

def refused(action, kind=Exception):
    "What the report would say of the error that `action` must raise."
    try:
        action()
    except kind as error:
        return box.explain(error)
    raise AssertionError("it was not refused")
"""


def state_of(folder):
    state = {}
    for path in [folder, *folder.rglob("*")]:
        status = path.lstat()
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        state[str(path.relative_to(folder))] = content, status.st_mode, status.st_ctime_ns, status.st_nlink
    return state


class Sandbox:
    """Runs code in a child process whose working folder, home and temporary folder all lie under `user`."""

    def __init__(self, root):
        self.root, self.user, self._runs = root, root / "user", 0
        self.folder = self.user / "work"
        for name in ("work", "home", "tmp"):
            (self.user / name).mkdir(parents=True)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def uncontained(self, source, *arguments):
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "XDG_"))}
        environment |= {"HOME": str(self.user / "home"), "TMPDIR": str(self.user / "tmp"), "CUDA_VISIBLE_DEVICES": ""}
        environment[NOTEBOOK_TMPDIR] = environment["TMPDIR"]  # as the notebook's own call of `environment` would
        program = self.root / "program.py"
        program.write_text(textwrap.dedent(source))
        command = [sys.executable, program, *arguments]
        done = subprocess.run(
            command, cwd=self.folder, env=environment, input="", capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done.stderr[-5000:]
        return done.stdout

    def run(self, source, allow=(), backstops=True, scratch=None, lacking=("landlock", "unshare"), prelude=None):
        """Returns what the code printed, having checked that it changed nothing of the user's.

        By default the system is like a container on Colab.
        """
        self._runs += 1
        self.scratch = scratch or self.root / f"scratch{self._runs}"
        self.scratch.mkdir(parents=True)
        before = state_of(self.user)
        start = LACKING.format(lacking=lacking if sys.platform == "linux" else ())
        start += prelude or PRELUDE.format(allow=allow, backstops=backstops)
        output = self.uncontained(start + textwrap.dedent(source), self.scratch)
        assert state_of(self.user) == before
        return output


@pytest.fixture
def sandbox(tmp_path):
    return Sandbox(tmp_path)


@pytest.fixture(params=[True, False], ids=["with_backstops", "patches_alone"])
def backstops(request):
    return request.param
