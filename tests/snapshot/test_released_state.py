"""State that a released cudadoc saved still opens. tests/fixtures/write_state.py says how it was written."""

import fractions
import json
import os
import pickletools
import random
import re
import sys
from pathlib import Path

import pytest
import torch

import cudadoc
from cudadoc.snapshot import rebuild, state_files
from cudadoc.snapshot.archive import Archive
from cudadoc.support import home
from tests.snapshot.in_process import Kernel

pytestmark = pytest.mark.colab
FIXTURES = Path(__file__).parents[1] / "fixtures"
IN_BOTH = """Workers attribute cached call cell file finish fresh function generator inert instance late missing module
saved_tensor set_attributes set_cell set_function set_shared_state set_state shell"""
CALLABLES = {
    1: f"{IN_BOTH} earlier set_tensor sparse tensor",
    2: f"""{IN_BOTH} array container dead_reference listed_tensor mapped_array object_array set_container set_layer
    set_objects set_optimizer set_tensor_extras simple_layer sparse_tensor table""",
}
FOLDER = "/notebooks"  # where the kernel that wrote format 2 had started


def install(fixture, name):
    """Under the key that the release gave it: Jupyter's name for the notebook, or else the kernel's folder."""
    path = state_files.state_folder() / f"{home.key_of(str(name))}.state"
    path.write_bytes(fixture.read_bytes())
    path.chmod(0o600)
    return path


def install_format(number):
    """Installs the fixture for this Python if there is one, since functions are saved as bytecode."""
    own = FIXTURES / f"format-{number}-{sys.implementation.cache_tag}.state"
    return install(own if own.exists() else FIXTURES / f"format-{number}-cpython-311.state", FOLDER)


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


@pytest.mark.parametrize("number", [1, 2])
def test_the_fixture_names_every_callable_of_its_format(number):
    archive = Archive(install_format(number))
    texts = set()
    for name in archive.index["blobs"]:
        data = b"" if "storage" in name or "buffer" in name else bytes(archive.blob(name, verify=True))
        while data:
            steps = list(pickletools.genops(data))
            texts |= {argument for _, argument, _ in steps if isinstance(argument, str)}
            data = data[steps[-1][2] + 1 :]

    assert archive.index["format"] == number
    assert set(CALLABLES[number].split()) <= texts & vars(rebuild).keys()


@pytest.mark.filterwarnings("ignore:Sparse CSR", "ignore:.*quantized")
@pytest.mark.parametrize("number", [1, 2])
def test_every_kind_of_variable_comes_back(number):
    path, namespace = install_format(number), {"get_ipython": lambda: "the shell"}

    told = Kernel(FOLDER, namespace).restore()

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
    assert got.report.error.message.endswith(("assert", "assert triggered"))
    assert "stream" not in namespace
    assert "stream" in told
    if Archive(path).index["python"] == sys.implementation.cache_tag:
        assert (got.step(), got.double(4), got.double.cache_parameters()["maxsize"]) == (50, 8, 7)
        assert (got.shared.level, type(got.shared)().level) == (3, 3)
    else:
        assert "compiled for cpython-311" in told


@pytest.mark.filterwarnings("ignore:Sparse CSR", "ignore:.*quantized")
def test_format_2_opens_whole(tmp_path, monkeypatch):
    """It also names cudadoc's public classes and functions, so those must stay importable from where they were."""
    monkeypatch.chdir(tmp_path)
    Path("mapped.dat").write_bytes(bytes([1, 2, 3, 4]))
    index = Archive(install_format(2)).index
    kernel = Kernel(FOLDER, {"get_ipython": lambda: "the shell"})

    told = kernel.restore()

    facts = [
        "network(torch.ones(1)).shape == (1,) and noted.note == 'mine' and noted.requires_grad",
        "queue.maxlen == 3 and dead() is None and mixed.tolist() == ['a', None]",
        "view.tolist() == [5, 3, 1] and over.data_ptr() == array.ctypes.data",
        "mapped.tolist() == [1, 2, 3, 4] and frame.values.tolist() == [[1, 0.5], [2, 1.5]]",
        "changed[:2] == [-1, 1]",
        "[type(error) for error in errors] == [cudadoc.StoppedCallError, cudadoc.BadValueError]",
        "'nll_loss' in str(explanation) and watch is cudadoc.watch",
    ]
    if index["python"] == sys.implementation.cache_tag:
        facts.append("type(deck) is Deck and deck == [1, 2] and reducing.names is names and stateful.kept == 1")
        saved = {
            name for stream in index["streams"].values() for name in (*stream["names"], *stream.get("imports", ()))
        }
        assert {name for name in saved - kernel.variables.keys() if name[0] != "_"} == {"stream"}
    assert [fact for fact in facts if not kernel.value(fact)] == [], told
    assert re.search("As they were when the cell failed, not when it began: .*changed", told)
    stored = cudadoc.Report.from_dict(json.loads((FIXTURES / "format-1.json").read_text()))
    assert (kernel.value("report"), kernel.value("str(report)")) == (stored, str(stored))
