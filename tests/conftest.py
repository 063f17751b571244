import contextlib
import os
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from cudadoc.support import faults
from tests import gpu
from tests.kernel import LOAD, Notebook

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("CUDADOC_NATIVE", "0")  # so that no test starts a compiler by accident
os.environ.setdefault("CUDADOC_NATIVE_CACHE", str(Path.home() / ".cache" / "cudadoc-tests"))  # one build for all tests
_fault_log = tempfile.NamedTemporaryFile(prefix="cudadoc-faults-")  # noqa: SIM115
os.environ.update(CUDADOC_DEBUG="1", CUDADOC_DEBUG_LOG=_fault_log.name)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore interrupts
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if {"notebook", "start_notebook", "living_kernel"} & set(item.fixturenames):
            item.add_marker(pytest.mark.kernel)
        if item.get_closest_marker("simulated") and gpu.kind() != "simulated":
            item.add_marker(pytest.mark.skip(reason="needs the simulated GPU"))


@pytest.fixture(autouse=True)
def take_faults():
    """A fault of cudadoc's, in any process, fails the test. One that provokes a fault calls this to get its text."""

    def take():
        log = Path(_fault_log.name)
        text = log.read_text(encoding="utf-8")
        log.write_text("")
        return text

    yield take
    faults._recent.clear()  # or the reports of later tests would list them
    if left := take():
        pytest.fail(left, pytrace=False)


@pytest.fixture
def needs_gpu():
    if gpu.kind() == "none":
        pytest.skip("needs a GPU, or a CUDA build of torch and g++ for the simulated one")


@pytest.fixture
def start_notebook():
    """Starts kernels with extra environment variables. They have a GPU if this machine can offer one.

    They have torch and Dynamo imported already. A test of the order of imports passes `preloaded=False`.
    """
    with contextlib.ExitStack() as stack:
        yield lambda **variables: stack.enter_context(Notebook(**{"preloaded": True} | variables))


@pytest.fixture
def notebook(needs_gpu, start_notebook):
    return start_notebook()


@pytest.fixture(scope="module")
def living_kernel():
    if gpu.kind() == "none":
        pytest.skip("needs a GPU, or a CUDA build of torch and g++ for the simulated one")
    with Notebook(preloaded=True) as notebook:
        yield notebook


@pytest.fixture
def guarded(living_kernel):
    """A kernel that one file's tests share, emptied and with the guard on, so that its GPU survives each of them."""
    living_kernel.ok(
        "%reset -f",
        f"{LOAD}\n%config CudaDoc.guard = True",
        "%config CudaDoc.snapshot_mb = None\n%config CudaDoc.replay_mb = None\n%config CudaDoc.replay_seconds = 600",
        "%reload_ext cudadoc\nimport torch\nimport torch.nn.functional as F\nfrom torch import nn",
    )
    return living_kernel
