"""State that a released cudadoc saved still opens. tests/fixtures/write_state.py says how it was written."""

import fractions
import os
import pickletools
import random
import sys
from pathlib import Path

import pytest
import torch

from cudadoc.snapshot import state_files
from cudadoc.snapshot.archive import Archive
from cudadoc.support import home
from tests.snapshot.in_process import Kernel

pytestmark = pytest.mark.colab
FIXTURES = Path(__file__).parents[1] / "fixtures"
CALLABLES = """Workers attribute cached call cell earlier file finish fresh function generator inert instance late
missing module saved_tensor set_attributes set_cell set_function set_shared_state set_state set_tensor shell
sparse tensor"""


def install(fixture, name):
    """Under the key that the release gave it: Jupyter's name for the notebook, or else the kernel's folder."""
    path = state_files.state_folder() / f"{home.key_of(str(name))}.state"
    path.write_bytes(fixture.read_bytes())
    path.chmod(0o600)
    return path


@pytest.fixture
def path(tmp_path):
    """The fixture for this Python if there is one, since functions are saved as bytecode."""
    own = FIXTURES / f"format-1-{sys.implementation.cache_tag}.state"
    return install(own if own.exists() else FIXTURES / "format-1-cpython-311.state", tmp_path)


def test_a_model_and_its_optimizer_come_back_under_the_notebooks_name(tmp_path, monkeypatch):
    monkeypatch.setenv("JPY_SESSION_NAME", str(tmp_path / "old.ipynb"))
    install(FIXTURES / "format-1.state", tmp_path / "old.ipynb")
    namespace = {}

    told = Kernel(tmp_path, namespace).restore()

    assert namespace["layer"].weight.tolist() == [[1.0, 2.0]]
    assert namespace["optimizer"].param_groups[0]["params"][0] is namespace["layer"].weight
    assert (namespace["history"], namespace["numbers"][-1], namespace["unreached"]) == ([0.5, "text"], 255, {"a": 1})
    assert "Not restored: stream" in told
    if sys.version_info[:2] == (3, 11):
        assert namespace["Scaler"]().apply(2) == 6
    else:
        assert "compiled for cpython-311" in told


def test_the_fixture_names_every_callable_of_format_1(path):
    archive = Archive(path)
    texts = set()
    for stream in ("reached", "others"):
        data = bytes(archive.blob(stream, verify=True))
        while data:
            steps = list(pickletools.genops(data))
            texts |= {argument for _, argument, _ in steps if isinstance(argument, str)}
            data = data[steps[-1][2] + 1 :]

    assert len(CALLABLES.split()) == 26
    assert set(CALLABLES.split()) <= texts


@pytest.mark.filterwarnings("ignore:Sparse CSR", "ignore:.*quantized")
def test_every_kind_of_variable_comes_back(path, tmp_path):
    namespace = {"get_ipython": lambda: "the shell"}

    told = Kernel(tmp_path, namespace).restore()

    got = type("Variables", (), {name: staticmethod(value) for name, value in namespace.items() if name[0] != "_"})
    assert (got.layer.weight.tolist(), got.layer.weight.grad.tolist()) == ([[1.0, 2.0]], [[3.0, 4.0]])
    assert got.optimizer.param_groups[0]["params"][0] is got.layer.weight
    assert got.unreached[0] is got.parts["layer"]
    assert got.coo.to_dense().tolist() == got.csr.to_dense().tolist() == [[1, 0], [0, 1]]
    assert got.quantized.dequantize().tolist() == [1.0, 2.0]
    assert torch.equal(got.generator.get_state(), torch.Generator().manual_seed(5).get_state())
    assert got.dice.random() == random.Random(6).random()
    assert (got.third, got.point.x, got.large.tolist()) == (fractions.Fraction(1, 3), 1.5, [7] * 6000)
    assert (got.os, got.output, got.shell, got.closed.closed) == (os, sys.stdout, "the shell", True)
    assert got.lock.acquire(blocking=False)
    assert [batch.tolist() for batch in got.loader] == [[1, 2, 3]]
    assert [widget.log("anything") is widget for widget in got.tracked] == [True, True]
    assert got.report.error.message == "assert"
    assert "stream" not in namespace
    assert "stream" in told
    if Archive(path).index["python"] == sys.implementation.cache_tag:
        assert (got.step(), got.double(4), got.double.cache_parameters()["maxsize"]) == (50, 8, 7)
        assert (got.shared.level, type(got.shared)().level) == (3, 3)
    else:
        assert "compiled for cpython-311" in told
