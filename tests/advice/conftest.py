import pytest

from tests import gpu
from tests.kernel import LOAD, Notebook


@pytest.fixture(scope="module")
def shared_kernel():
    if gpu.kind() == "none":
        pytest.skip("needs a GPU, or a CUDA build of torch and g++ for the simulated one")
    with Notebook() as notebook:
        notebook.ok(LOAD, "%config CudaDoc.guard = True", "_own = {*globals(), '_own'}")
        yield notebook


@pytest.fixture
def guarded(shared_kernel):
    """A kernel under the guard, with no variables or cells left from other tests."""
    shared_kernel.ok(
        "for _name in set(globals()) - _own: del globals()[_name]\n"
        "__import__('cudadoc.source.frames').source.frames.cells.clear()"
    )
    return shared_kernel
