"""Saved state goes to its own notebook, and to no other unasked."""

import json
import os
import re

import pytest

from cudadoc.notebook import state
from cudadoc.snapshot import state_files
from tests.snapshot.in_process import Kernel


@pytest.fixture
def open_notebook(tmp_path, monkeypatch):
    """As Jupyter does: it makes the file if there is none, and gives its name to the kernel."""

    def open_notebook(name, kernel_id, on_disk=True):
        if on_disk and not (tmp_path / name).exists():
            (tmp_path / name).write_text(json.dumps({"cells": [{"id": f"first-of-{kernel_id}"}]}))
        monkeypatch.setenv("JPY_SESSION_NAME", str(tmp_path / name))
        return Kernel(tmp_path, kernel_id=kernel_id)

    return open_notebook


def owner_for(kernel, **options):
    kernel.restore(**options)
    return kernel.variables.get("owner")


@pytest.mark.parametrize("on_disk", [True, False])
def test_a_notebook_that_is_renamed_while_it_runs(open_notebook, tmp_path, on_disk):
    kernel = open_notebook("Untitled.ipynb", "a", on_disk).run("owner = 'a'", cell_id="first-of-a")
    if on_disk:
        (tmp_path / "Untitled.ipynb").rename(tmp_path / "train.ipynb")
    kernel.fail("import os")
    if on_disk:
        assert owner_for(open_notebook("Untitled.ipynb", "b")) is None

    restarted = open_notebook("train.ipynb", "a", on_disk)

    assert "from before the failing cell, In [2] (import os)" in restarted.restore()
    assert restarted.value("owner") == "a"
    assert owner_for(open_notebook("Untitled.ipynb", "c", on_disk)) is None
    assert owner_for(open_notebook("other.ipynb", "d", on_disk)) is None
    assert owner_for(open_notebook("train.ipynb", "next day", on_disk), earlier=True) == ("a" if on_disk else None)


def test_a_new_notebook_that_takes_the_name_before_the_failure_gets_nothing(open_notebook, tmp_path):
    kernel = open_notebook("Untitled.ipynb", "a").run("owner = 'a'")
    (tmp_path / "Untitled.ipynb").rename(tmp_path / "train.ipynb")
    new = open_notebook("Untitled.ipynb", "b")
    kernel.fail()

    assert [owner_for(new), owner_for(new, earlier=True)] == [None, None]


def test_a_notebook_that_is_renamed_copied_or_deleted_after_its_kernel_has_ended(open_notebook, tmp_path):
    open_notebook("Untitled.ipynb", "a").run("owner = 'a'").fail()
    (tmp_path / "Untitled.ipynb").rename(tmp_path / "train.ipynb")
    (tmp_path / "copy.ipynb").write_bytes((tmp_path / "train.ipynb").read_bytes())

    kernels = [open_notebook(f"{name}.ipynb", name) for name in ("Untitled", "copy", "train")]

    assert [owner_for(kernel) for kernel in kernels] == [None, None, None]
    assert re.search("of Untitled.ipynb .* %cudadoc restore --earlier", kernels[2].restore())
    assert [owner_for(kernel, earlier=True) for kernel in kernels] == [None, "a", "a"]

    (tmp_path / "train.ipynb").unlink()
    (tmp_path / "Untitled.ipynb").unlink()
    assert owner_for(open_notebook("Untitled.ipynb", "b")) is None


def test_a_name_that_was_given_up_before_cudadoc_was_loaded_goes_to_another_notebook(open_notebook):
    kernel = open_notebook("Untitled.ipynb", "a", on_disk=False).run("owner = 'a'")
    new = open_notebook("Untitled.ipynb", "b")
    kernel.fail()

    assert [owner_for(new), owner_for(open_notebook("train.ipynb", "a"))] == [None, "a"]


def test_a_notebook_that_is_moved_to_another_folder(open_notebook, tmp_path, monkeypatch):
    open_notebook("train.ipynb", "a").run("owner = 'a'").fail()
    (folder := tmp_path / "project").mkdir()
    monkeypatch.setenv("JPY_SESSION_NAME", str((tmp_path / "train.ipynb").rename(folder / "train.ipynb")))

    assert owner_for(Kernel(folder, kernel_id="b"), earlier=True) == "a"


def test_a_restart_that_spells_the_name_in_another_way(open_notebook, tmp_path, monkeypatch):
    open_notebook("train.ipynb", "a").run("owner = 'a'").fail()
    monkeypatch.setenv("JPY_SESSION_NAME", "train.ipynb")

    assert owner_for(Kernel(tmp_path, kernel_id="a")) == "a"


def test_a_new_kernel_in_colab_gets_the_state_though_the_file_is_out_of_sight(open_notebook, monkeypatch):
    monkeypatch.setattr(state, "in_colab", lambda: True)
    open_notebook("fileId=1", "a", on_disk=False).run("owner = 'a'").fail()

    assert owner_for(open_notebook("fileId=1", "b", on_disk=False)) == "a"


def test_a_notebook_that_is_saved_by_replacing_its_file(open_notebook, tmp_path):
    open_notebook("train.ipynb", "a").run("owner = 'a'").fail()
    (tmp_path / "new").write_bytes((tmp_path / "train.ipynb").read_bytes())
    (tmp_path / "new").replace(tmp_path / "train.ipynb")

    assert owner_for(open_notebook("train.ipynb", "b")) == "a"


def test_notebooks_in_vs_code_are_known_by_their_own_variable(tmp_path):
    def kernel(name, kernel_id):
        return Kernel(tmp_path, {"__vsc_ipynb_file__": str(tmp_path / name)}, kernel_id)

    kernel("a.ipynb", "1").run("owner = 'a'").fail()

    assert [owner_for(kernel("b.ipynb", "1")), owner_for(kernel("a.ipynb", "2"))] == [None, "a"]


def test_without_names_another_kernel_in_the_folder_must_ask(tmp_path):
    Kernel(tmp_path, kernel_id="a").run("owner = 'a'").fail()
    other = Kernel(tmp_path, kernel_id="b")

    assert "%cudadoc restore --earlier" in other.restore()
    assert "owner" not in other.variables
    other.fail("import os"), other.fail("import os")
    assert owner_for(other, earlier=True) == "a"


def test_each_earlier_run_can_be_reached_past_those_that_have_nothing(tmp_path):
    for cell in ("owner = 'a'", "owner = 'b'", "import os", "owner = 'c'"):
        Kernel(tmp_path).run(cell).fail()
    kernel = Kernel(tmp_path)

    assert [owner_for(kernel, earlier=earlier, overwrite=True) for earlier in (False, True, True, True)] == [*"cbab"]
    assert ["further back" in kernel.restore(earlier=True, overwrite=True) for _ in "ab"] == [False, True]


def test_the_sweep_spares_other_machines_and_the_users_own_folders(tmp_path):
    machine, dead = state_files._machine(), 2**22 + 5
    names = [f"cudadoc-scratch-{'0' * 20}-{dead}-abcdefgh", "cudadoc-20261225-results"]
    names.append(f"cudadoc-scratch-{machine}-{os.getpid()}-abcdefgh")
    for name in (*names, f"cudadoc-scratch-{machine}-{dead}-abcdefgh"):
        (tmp_path / name).mkdir()

    state_files.sweep(tmp_path)

    assert sorted(os.listdir(tmp_path)) == sorted(names)
