import contextlib
import itertools
import multiprocessing
import os
import signal
import sys
import tempfile
import time

import psutil
import pytest
import torch

from cudadoc.sandbox import forked

pytestmark = pytest.mark.skipif(not forked.AVAILABLE, reason="needs Linux")


def wait_for_the_end_of(process):
    patience = time.monotonic() + 60
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(process).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < patience
            time.sleep(0.01)


def test_a_child_that_hangs_is_ended_and_its_results_so_far_are_kept():
    def work():
        yield os.getpid()
        time.sleep(600)

    (child,) = forked.results(work, 4)

    wait_for_the_end_of(child)


def test_a_child_ends_with_its_parent():
    receiver, sender = multiprocessing.Pipe()

    def work(_):
        yield os.getpid()
        time.sleep(600)

    def be_parent():
        values = forked.stream(work, forked.Terms(time.monotonic() + 600))
        sender.send(next(values))
        os._exit(0)

    (parent := multiprocessing.get_context("fork").Process(target=be_parent)).start()
    parent.join()

    assert receiver.poll()
    wait_for_the_end_of(receiver.recv())


@pytest.mark.thorough
def test_an_interrupt_at_any_line_leaves_no_child_and_no_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    own, before, interrupted = os.getpid(), psutil.Process().children(), set()

    def at_a_new_line(frame, event, _):
        if os.getpid() != own or frame.f_code.co_filename != forked.__file__:
            return None
        if event == "line" and frame.f_lineno not in interrupted and len(interrupted) == count:
            interrupted.add(frame.f_lineno)
            signal.raise_signal(signal.SIGINT)
        return at_a_new_line

    for count in itertools.count():
        sys.settrace(at_a_new_line)
        try:
            found = forked.results(lambda: [1], 60)
        except KeyboardInterrupt:
            found = None
        finally:
            sys.settrace(None)
        assert psutil.Process().children() == before and not list(tmp_path.iterdir())
        if len(interrupted) == count:
            break
        assert found is None
    assert found == [1] and count > 20


def test_a_child_writes_only_to_its_own_copy_of_shared_memory():
    small, large = torch.zeros(2).share_memory_(), torch.zeros(2**20).share_memory_()
    counter = multiprocessing.Value("i", 0)

    def work():
        with counter.get_lock():
            small[0] = large[0] = counter.value = 1
        yield int(small.sum() + large.sum()) + counter.value

    assert forked.results(work, 60) == [3]
    assert not (small.any() or large.any() or counter.value)
