import pytest

from tests.notebook.resume.programs import TOOLS


@pytest.fixture
def kernel(living_kernel):
    """A kernel that one file's tests share. It makes no snapshots, and has no time for the trial after a resume."""
    living_kernel.ok(TOOLS)
    return living_kernel
