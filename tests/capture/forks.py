"""Runs a test on the GPU, in a process of its own: one failure ruins a process.

Importing torch takes seconds, so a server does that once, without starting CUDA, and forks for each test.
"""

import ast
import atexit
import ctypes
import faulthandler
import functools
import inspect
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import pytest

from tests import gpu

_PASSED, _SKIPPED = 77, 78  # so that an early exit with status 0 is no pass


def on_gpu(test=None, **variables):
    """Decorates a test, optionally with environment variables. Its arguments must be picklable."""
    if test is None:
        return functools.partial(on_gpu, **variables)

    @functools.wraps(test)
    def in_child(**arguments):
        status, output = run(test, arguments, **variables)
        if status == _SKIPPED:
            pytest.skip(output)
        if status != _PASSED:
            pytest.fail(f"exit status {status}\n{output[-6000:]}", pytrace=False)

    return in_child


def run(function, arguments, **variables):
    """Calls a module-level function in a new process, and returns its exit status and output."""
    if gpu.kind() == "none":
        pytest.skip("needs a GPU, or a CUDA build of torch and g++ for the simulated one")
    server = _server()
    pickle.dump((inspect.getfile(function), function.__name__, arguments, variables), server.stdin)
    server.stdin.flush()
    return pickle.load(server.stdout)


def passed(outcome):
    assert outcome[0] == _PASSED, outcome[1][-6000:]
    return True


@functools.cache
def _server():
    command = [sys.executable, "-c", "from tests.capture.forks import _serve; _serve()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen(command, cwd=Path(__file__).parents[2], env=gpu.environment(), **pipes)
    atexit.register(server.kill)  # closing its input is not enough: a loader's worker may have inherited that
    return server


def _serve():
    import torch._dynamo  # noqa: F401  Optimizers and dispatch modes import it, which takes seconds too.

    import cudadoc.capture.watcher  # noqa: F401

    while sys.stdin.buffer.peek(1):
        path, name, arguments, variables = pickle.load(sys.stdin.buffer)
        function = inspect.unwrap(_module(path)[name])
        with tempfile.TemporaryFile() as output, tempfile.TemporaryDirectory() as shared_memory:
            if not (child := os.fork()):
                os.dup2(output.fileno(), 1)
                os.dup2(output.fileno(), 2)
                os.environ.update({key: str(value) for key, value in variables.items()})
                os._exit(_call(function, arguments, shared_memory))
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            output.seek(0)
            lines = output.read().decode(errors="replace").splitlines()
        pickle.dump((status, "\n".join(line for line in lines if "thread: [" not in line)), sys.stdout.buffer)
        sys.stdout.buffer.flush()


def _call(function, arguments, shared_memory):
    from cudadoc.capture import pages

    if gpu.kind() == "simulated":  # a real GPU may not register a file that lies on a disk
        pages.SHARED_MEMORY = Path(shared_memory)
    faulthandler.enable()
    signal.alarm(600)
    try:
        function(**arguments)
        return _PASSED
    except pytest.skip.Exception as skipped:
        print(skipped)
        return _SKIPPED
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        for path in Path("/dev/shm").glob(f"{pages.prefix()}*-{os.getpid()}-*"):
            path.unlink(missing_ok=True)
        sys.stdout.flush()


@functools.cache
def _module(path):
    from _pytest.assertion.rewrite import rewrite_asserts

    source = Path(path).read_bytes()
    rewrite_asserts(tree := ast.parse(source), source, path)
    variables = {"__name__": Path(path).stem, "__file__": path}
    exec(compile(tree, path, "exec"), variables)
    return variables


def counter(name):
    """One of the simulated GPU's counters."""
    return ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_char_p)(("simcuda_counter", ctypes.CDLL(None)))(name.encode())


def fail_unseen(code=710):
    """Fails as a kernel would that cudadoc cannot see."""
    ctypes.CDLL(None).simcuda_fail(code, b"")


def stall():
    ctypes.CDLL(None).simcuda_stall()
