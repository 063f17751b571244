"""A static cache costs one wait for each token, however many layers it has, and is protected all the same."""

import contextlib

import pytest
import torch

from cudadoc.capture.watcher import Watcher
from tests.capture.forks import counter, on_gpu
from tests.capture.watching import stopped, zeros

pytestmark = [pytest.mark.colab, pytest.mark.simulated]


@on_gpu
def test_one_wait_for_each_token_and_no_stale_judgement():
    from transformers.cache_utils import Cache, StaticLayer, StaticSlidingWindowLayer

    def write(layers=range(4), tokens=1):
        for layer in layers:
            cache.update(zeros(1, 1, tokens, 2), zeros(1, 1, tokens, 2), layer)

    def prefilled():
        nonlocal cache
        cache = Cache([StaticLayer(5), StaticSlidingWindowLayer(9, 9), StaticLayer(5), StaticLayer(5)])
        write(tokens=2)
        return [layer.cumulative_length for layer in cache.layers]

    watcher, cache = Watcher("test", protect=True), None
    for setting in (contextlib.nullcontext(), torch.device("cuda")):
        with setting:
            prefilled()
            waits = counter("syncs")
            write(), write(tokens=2)
            assert counter("syncs") - waits == 2
            finding = stopped(watcher, write)
        assert (finding.bad_values, finding.bound, finding.site.function) == ([5], 5, "write")

    prefilled()[2].data.fill_(7)  # between two tokens, and leaving no trace
    assert stopped(watcher, write).bad_values == [7]
    for setting in (contextlib.nullcontext, torch.inference_mode):
        for layer, value in [(1, 9), (2, -1)]:
            with setting():
                counts = prefilled()
                write([0])
                counts[layer].fill_(value)
                assert stopped(watcher, lambda: write([1, 2])).bad_values == [value]
    prefilled()
    write([0])
    assert stopped(watcher, lambda: write([2], tokens=4)).bad_values == [5]
