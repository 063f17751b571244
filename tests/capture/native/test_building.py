"""When the check is built, and what happens when it cannot be. A script that copies the real one is the compiler."""

import os
import time

import psutil
import pytest

from cudadoc.capture.native import FastPath, build
from cudadoc.capture.watcher import Watcher
from cudadoc.support import memory
from tests.capture.native.building import needs_compiler

pytestmark = needs_compiler
ENOUGH = 10**6  # checks


@pytest.fixture(scope="module")
def built():
    path = build.library_path()
    if not path.exists():
        build.NativeBuild(path, awaited=True).has_ended(wait=True)
    return path


@pytest.fixture
def compiler(built, tmp_path, monkeypatch):
    """Takes the script's last command, in which $out is the file to write. Returns the file that counts its runs."""
    monkeypatch.delenv("CUDADOC_NATIVE")
    monkeypatch.delenv("CUDADOC_NATIVE_CACHE")
    monkeypatch.setenv("CUDADOC_HOME", str(tmp_path / "my home"))
    monkeypatch.setenv("CXX", str(tmp_path / "compiler"))
    monkeypatch.setattr(memory, "available", lambda: 10**10)

    def write(command=f"cp '{built}' \"$out\""):
        (tmp_path / "compiler").write_text(f"#!/bin/sh\nfor out; do :; done\nnice >> '{tmp_path}/runs'\n{command}\n")
        (tmp_path / "compiler").chmod(0o700)
        return tmp_path / "runs"

    return write


@pytest.fixture
def path(compiler):
    watcher = Watcher("building", protect=True)
    yield watcher.native
    watcher.close()


def until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def settle(path):
    until(lambda: path.consider(ENOUGH) or "being built" not in path.describe())


def test_it_waits_until_it_pays_and_two_kernels_build_it_once(compiler, path, monkeypatch):
    runs = compiler()
    path.consider(1000)
    assert "cost little" in path.describe()
    with monkeypatch.context() as patch:
        patch.setattr(memory, "available", lambda: 10**9)
        path.consider(ENOUGH)
        assert "memory to spare" in path.describe()
    other_kernel = build.NativeBuild(build.library_path())
    settle(path)
    assert other_kernel.has_ended(wait=True) and path.in_use
    assert runs.read_text() == "19\n" and build.library_path().parent.stat().st_mode & 0o077 == 0
    path.switch(False)
    later = FastPath()
    later.switch(True)
    assert later.in_use  # at once, from the cache
    later.switch(False)


def test_with_no_compiler(path):
    path.consider(ENOUGH)
    assert not path.in_use and "no C++ compiler" in path.describe()


def test_a_library_that_crashes_is_never_loaded_nor_built_again(compiler, path, monkeypatch, capfd):
    crash = "__attribute__((constructor)) void crash() { __builtin_trap(); }"
    runs = compiler(f"echo '{crash}' | c++ -shared -fPIC -x c++ - -o \"$out\"")
    settle(path)
    later = FastPath()
    later.switch(True)
    settle(later)
    assert not path.in_use and not build.library_path().exists() and "failed" in later.describe()
    assert len(runs.read_text().split()) == 1 and capfd.readouterr() == ("", "")


def test_a_library_that_others_can_write_is_not_loaded(built, path):
    build.library_path().write_bytes(built.read_bytes())
    build.library_path().chmod(0o666)
    path.consider(0)
    assert not path.in_use and "others can write" in path.describe()


def test_turning_it_off_ends_the_build(compiler, path):
    runs = compiler("exec sleep 600")
    earlier = set(psutil.Process().children(recursive=True))
    path.consider(ENOUGH)
    until(runs.exists)
    started = set(psutil.Process().children(recursive=True)) - earlier
    assert len(started) >= 2 and os.getpgid(0) not in {os.getpgid(each.pid) for each in started if each.is_running()}
    path.allowed = False
    until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in started))
    path.consider(ENOUGH)
    assert "turned off" in path.describe() and not build.has_failed_lately(build.library_path())
