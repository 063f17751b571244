import pytest

from tests import gpu
from tests.explain.advice.example import REMEMBER_START, START_AFRESH
from tests.kernel import LOAD_PROTECTED, Notebook


@pytest.fixture(scope="package")
def shared_kernel():
    if gpu.kind() == "none":
        pytest.skip("needs a GPU, or a CUDA build of torch and g++ for the simulated one")
    with Notebook(USE_HUB_KERNELS="NO") as notebook:
        notebook.ok(LOAD_PROTECTED, REMEMBER_START)
        yield notebook


@pytest.fixture
def protected(shared_kernel):
    """A kernel in the default mode, with no variables, cells or files left from other tests."""
    shared_kernel.ok(START_AFRESH)
    return shared_kernel
