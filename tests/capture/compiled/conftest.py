import pytest
import torch

from cudadoc.capture import compiled, intercept
from cudadoc.capture.watcher import Watcher


@pytest.fixture
def watcher():
    """Checks CPU calls as the guard does, but leaves compiled code compiled, as protection does."""
    watcher = Watcher("compiled", record=False, guard=True)
    compiled.watch(watcher)
    torch.compiler.reset()
    yield watcher
    watcher.close()


@pytest.fixture
def opaque():
    """A backend whose kernels cudadoc cannot see. It keeps the code of each graph that it is given."""

    def backend(module, _):
        backend.graphs.append(module.code)

        def run(*inputs):
            with intercept.unobserved():
                return module(*inputs)

        return run

    backend.graphs = []
    return backend
