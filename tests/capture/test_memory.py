"""The ring's pages, what dead processes leave of them, and pinned memory after a failure."""

import errno
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from cudadoc.capture import context, pages, pinned, ring, runtime
from cudadoc.capture.watcher import Watcher
from tests.capture import forks
from tests.capture.forks import counter, fail_unseen, on_gpu
from tests.capture.test_recorder import wrap_the_ring
from tests.capture.watching import cuda, recorded

simulated = pytest.mark.simulated
colab = pytest.mark.colab  # for pinned memory, which is protected in another way before torch 2.14


def look_up(index):
    return torch.ones(3, device="cuda")[cuda([0, index])]


def still_finds_it(watcher):
    assert look_up(1).tolist() == [1, 1]
    assert watcher.problem is None
    assert recorded(watcher, lambda: look_up(3)).bad_values == [3]


@colab
@simulated
@on_gpu(SIMCUDA_REFUSE="cudaHostRegister")
def test_refused_registration_falls_back_to_pinned_memory():
    still_finds_it(watcher := Watcher("test"))
    assert "would not survive an abort" in watcher.limitations[0] and "refused" in watcher.limitations[0]
    assert counter("pinned_bytes") <= 16 * 2**20 and not list(pages.SHARED_MEMORY.iterdir())
    watcher.close()  # freeing that memory now would abort


@simulated
@on_gpu(SIMCUDA_REFUSE="cudaHostRegister,cudaHostAlloc")
def test_with_no_memory_at_all_the_recorder_is_off_and_the_user_undisturbed():
    watcher = Watcher("test")
    assert [look_up(1).tolist() for _ in range(2)] == [[1, 1]] * 2
    assert not watcher.recording and "The recorder is off" in watcher.limitations[0]
    assert not list(pages.SHARED_MEMORY.iterdir())


@simulated
@pytest.mark.parametrize("trouble", ["missing", "full"])
@on_gpu
def test_without_shared_memory_it_uses_private_pages(trouble):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    folder = pages.SHARED_MEMORY
    if trouble == "full":
        os.posix_fallocate = full
    else:
        pages.SHARED_MEMORY /= "missing"
    still_finds_it(watcher := Watcher("test"))
    assert "shared memory is not available" in watcher.limitations[0]
    assert not list(folder.iterdir())


@on_gpu
def test_without_the_runtimes_own_function_it_copies_through_torch():
    pytest.MonkeyPatch().setattr(runtime, "library", lambda: None)
    watcher = Watcher("test")
    with torch.inference_mode():
        torch.ones(2, 3, device="cuda").multinomial(1)
    wrap_the_ring(1)  # which asks about events
    assert watcher.recorder.pages._cuda is None
    still_finds_it(watcher)


@on_gpu
def test_closing_gives_everything_back_and_watching_can_start_again():
    for _ in range(3):
        watcher = Watcher("test")
        look_up(1)
        path = watcher.recorder.pages.path
        assert path.stat().st_mode & 0o777 == 0o600
        watcher.close()
        assert not path.exists() and Watcher.active() is None
    del watcher
    assert path.name not in Path("/proc/self/maps").read_text()
    still_finds_it(Watcher("test"))


def die(folder, key, index=3, then="abort"):
    pages.SHARED_MEMORY = folder
    watcher = Watcher(key)
    look_up(index)
    if then == "report":
        recorded(watcher)
        watcher.reported()
    elif then == "unseen":
        fail_unseen()
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture
def dies(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "SHARED_MEMORY", tmp_path)

    def run(key, **how):
        assert forks.run(die, {"folder": tmp_path, "key": key, **how})[0] == -signal.SIGKILL

    return run


@simulated
def test_evidence_outlives_its_process_and_is_given_out_once_to_its_own_key(dies, tmp_path):
    dies("mine")
    assert pages.sweep("other") is None
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 10_000
    when, evidence = pages.sweep("mine")
    assert (evidence.finding.bad_values, evidence.finding.site.function) == ([3], "look_up")
    assert time.time() - 600 < when <= time.time()
    assert pages.sweep("mine") is None and not list(tmp_path.iterdir())


def sweep_slowly(folder, key, reading):
    pages.SHARED_MEMORY, judge = folder, ring.judge

    def judge_slowly(memory):
        reading.touch()
        time.sleep(0.5)
        return judge(memory)

    ring.judge = judge_slowly
    assert bool(pages.sweep(key)) == (key == "mine")


@simulated
@pytest.mark.parametrize(("first_reader", "left"), [(None, [3]), ("other", [3]), ("mine", None)], ids=str)
def test_evidence_is_given_out_once_while_another_process_reads_it(dies, tmp_path, first_reader, left):
    dies("mine")
    reading = tmp_path / "reading"
    with ThreadPoolExecutor() as pool:
        first = pool.submit(forks.run, sweep_slowly, {"folder": tmp_path, "key": first_reader, "reading": reading})
        while not (reading.exists() or first.done()):
            time.sleep(0.01)
        found = pages.sweep("mine")
    assert forks.passed(first.result())
    assert (found and found[1].finding.bad_values) == left
    assert list(tmp_path.iterdir()) == [reading]


@simulated
@pytest.mark.parametrize("how", [{"index": 1}, {"index": 1, "then": "unseen"}, {"then": "report"}], ids=str)
@pytest.mark.parametrize("reader", ["mine", "other"])
def test_a_ring_with_nothing_to_tell_is_deleted_by_anyone(dies, tmp_path, how, reader):
    dies("mine", **how)
    assert len(list(tmp_path.iterdir())) == 1
    assert pages.sweep(reader) is None and not list(tmp_path.iterdir())


@simulated
def test_unclaimed_evidence_does_not_pile_up(dies, tmp_path, monkeypatch):
    for number in range(4):
        dies(f"key{number}")
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < ring.SIZE + 30_000  # each start tidies
    monkeypatch.setattr(pages, "_MOST_KEPT", 2)
    pages.sweep()
    older, newer = sorted(tmp_path.iterdir())
    assert "key2" in older.name and "key3" in newer.name
    os.utime(older, (0, 0))
    pages.sweep()
    assert list(tmp_path.iterdir()) == [newer]


@simulated
def test_a_damaged_ring_proves_nothing_and_a_locked_one_is_not_read(dies, tmp_path):
    dies("mine")
    pages.sweep()
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    hold = "import fcntl, sys; fcntl.lockf(f := open(sys.argv[1], 'r+'), fcntl.LOCK_EX); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", hold, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        assert pages.sweep("mine") is None and path.read_bytes() == whole
        owner.communicate(b"\n")
    description = ring.FIRST_SEGMENT + ring.ENTRY.size
    unwritten = whole[:description].ljust(len(whole), bytes([ring.POISON]))
    for damaged in (whole[:5], whole[:-16], unwritten, b"x" + whole[1:]):
        path.write_bytes(damaged)
        path.chmod(0o600)
        assert pages.sweep("mine") is None and not path.exists()


def pinned_loop(watch, workers, bad_at=20, rows=64):
    watcher = Watcher("test") if watch else None
    labels = torch.zeros(rows, dtype=torch.int64)
    labels[bad_at:] = 3
    loader = DataLoader(TensorDataset(torch.zeros(rows, 3), labels), 2, pin_memory=True, num_workers=workers)

    def train():
        for scores, target in loader:
            torch.nn.functional.cross_entropy(scores.cuda(non_blocking=True), target.cuda(non_blocking=True)).item()

    if bad_at == rows:
        train()
        return watcher
    if watcher:
        assert recorded(watcher, train).bad_values == [3]
        del loader
        watcher.close()
    else:
        with pytest.raises(RuntimeError):
            train()


@simulated
@pytest.mark.skipif(torch.__version__ >= "2.15", reason="later versions may survive by themselves")
def test_unwatched_a_pinned_loop_does_abort():
    assert forks.run(pinned_loop, {"watch": False, "workers": 0})[0] == -signal.SIGABRT


@colab
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("lag", [1, 12])
def test_a_pinned_loop_does_not_abort(workers, lag):
    assert forks.passed(forks.run(pinned_loop, {"watch": True, "workers": workers}, SIMCUDA_LAG=lag))


@colab
@simulated
@on_gpu
def test_a_healthy_pinned_loop_reuses_its_memory():
    pinned_loop(watch=True, workers=0, bad_at=1000, rows=1000)
    assert counter("pinned_bytes") < 1000  # of 20,000 that passed through


@colab
@simulated
@on_gpu(SIMCUDA_DEVICES=2)
def test_holding_pinned_memory_asks_only_the_gpus_in_use():
    holder = pinned.PinnedHolder()
    torch.zeros(1, device="cuda:1")
    for _ in range(3):
        torch.zeros(4).pin_memory().to("cuda:1", non_blocking=True)
    assert len(holder._held) == 1 and context.used_devices() == [1]


@pytest.mark.skipif(torch.__version__ < "2.14", reason="the setting is new")
@on_gpu
def test_the_users_allocator_settings_are_kept():
    torch._C._accelerator_setAllocatorSettings("max_split_size_mb:128")
    watcher = Watcher("test")
    look_up(1)
    assert torch._C._accelerator_getAllocatorSettings() == "max_split_size_mb:128,pinned_free_catch_all:True"
    assert torch.cuda.memory_stats()["max_split_size"] == 128 * 2**20
    watcher.close()
    assert torch._C._accelerator_getAllocatorSettings() == "max_split_size_mb:128"
