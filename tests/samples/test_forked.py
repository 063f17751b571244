import contextlib
import multiprocessing
import os
import time

import psutil
import pytest
import torch

from cudadoc.sandbox import forked

pytestmark = pytest.mark.skipif(not forked.AVAILABLE, reason="needs Linux")


def test_a_child_that_hangs_is_ended_and_its_results_so_far_are_kept():
    def work():
        yield os.getpid()
        time.sleep(600)

    (child,) = forked.results(work, 4)
    patience = time.monotonic() + 60

    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(child).status() != psutil.STATUS_ZOMBIE:  # it ends just after its supervisor
            assert time.monotonic() < patience
            time.sleep(0.01)


def test_a_child_writes_only_to_its_own_copy_of_shared_memory():
    small, large = torch.zeros(2).share_memory_(), torch.zeros(2**20).share_memory_()
    counter = multiprocessing.Value("i", 0)

    def work():
        with counter.get_lock():
            small[0] = large[0] = counter.value = 1
        yield int(small.sum() + large.sum()) + counter.value

    assert forked.results(work, 60) == [3]
    assert not (small.any() or large.any() or counter.value)
