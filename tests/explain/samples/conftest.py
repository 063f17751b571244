import pytest

from tests.kernel import LOAD_PROTECTED

IMPORTS = """
import os, tempfile
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import *
os.chdir(tempfile.mkdtemp(dir={folder!r}))
torch.manual_seed(0)
def classify(labels, classes=3):
    F.cross_entropy(torch.zeros(len(labels), classes, *labels.shape[1:]).cuda(), labels.cuda())
"""


@pytest.fixture
def protected(living_kernel):
    """A kernel that one file's tests share, emptied and in a new folder."""
    imports = IMPORTS.format(folder=str(living_kernel.folder))
    living_kernel.ok("%reset -f", LOAD_PROTECTED, f"%reload_ext cudadoc\n{imports}")
    return living_kernel


@pytest.fixture
def origin_of(protected):
    """Runs cells of which the last fails, and gives the origin in the first report, for which no replay has run."""

    def run(*cells):
        protected.ok("pass", *cells[:-1])
        result = protected.run(cells[-1])
        assert result.reports, result.tracebacks
        assert result.reports[0]["replay"]["state"] == "not_run"
        return result.reports[0]["finding"]["origin"]

    return run


@pytest.fixture
def scan_of(protected):
    return lambda: protected.ok("%cudadoc scan").reports[-1]["scan"]
