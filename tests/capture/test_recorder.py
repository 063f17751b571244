"""The recorder finds the GPU's own bad values wherever the call was made, or stays silent."""

import contextlib
import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F

from cudadoc.capture import context, ring
from cudadoc.capture.watcher import Watcher
from tests.capture.forks import counter, fail_unseen, on_gpu, stall
from tests.capture.watching import caught, cuda, in_each_mode, recorded, suspect, watching, zeros

pytestmark = pytest.mark.colab
simulated = pytest.mark.simulated
MB = 2**20


def wrap_the_ring(laps):
    """Each call has other values, all of which would be bad for a table of 3 rows."""
    table, index = zeros(100), torch.arange(10, 10 + 12_000, device="cuda") % 90 + 10
    for _ in range(laps * ring.SIZE // index.nbytes + 1):
        table.index_select(0, index)


def training_step():
    net = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9)).cuda()
    ids, many, mask = cuda([1, 2, 3]), zeros(40_000, dtype=torch.int64), cuda([True, False, True])

    def step():
        scores = net(ids)
        loss = F.cross_entropy(scores, ids) + scores[many].sum() + F.binary_cross_entropy(scores.sigmoid(), scores * 0)
        loss = loss + F.cross_entropy(scores[many], many) + F.embedding_bag(ids, scores.T, ids * 0).sum()
        (loss + scores[0, :3].masked_scatter(mask, scores[1, :2]).sum() + F.one_hot(ids, 9).sum()).backward()
        scores.detach().softmax(-1).multinomial(1)

    return step


@simulated
@on_gpu
def test_no_wait_is_added_even_as_the_ring_starts_and_wraps():
    step = training_step()

    def waits():
        before = counter("syncs")
        step()
        wrap_the_ring(2)
        return counter("syncs") - before

    plain = waits()
    watcher = Watcher("test")
    assert waits() == plain
    assert counter("bytes_to_host") > 2 * ring.SIZE
    assert (watcher.recorder.missed, watcher.problem, suspect(watcher)) == (0, None, None)
    assert ring.SIZE <= 16 * MB and counter("pinned_bytes") == 0


@simulated
@on_gpu
def test_the_guard_waits_once_for_each_checked_call():
    Watcher("test", guard=True)
    table, small, large = zeros(3, 3), cuda([0, 1]), zeros(40_000, dtype=torch.int64)
    many = zeros(300, 300) + 0.5
    calls = [lambda: table[small], lambda: table[small, small], lambda: table[large], lambda: many.multinomial(1)]
    for call in [*calls, lambda: F.one_hot(small, 3), lambda: F.binary_cross_entropy(many, many)]:
        before = counter("syncs")
        call()
        assert counter("syncs") == before + 1


@on_gpu
def test_a_late_failure_counts_the_runs_before_it():
    watcher, table = Watcher("test"), zeros(5000)
    wrap_the_ring(1)

    def loop():
        for step in torch.arange(6000, device="cuda").split(1):
            table.index_select(0, step)

    finding = recorded(watcher, loop)
    assert (finding.bad_values, finding.runs, finding.site.code) == ([5000], 5000, "table.index_select(0, step)")


@on_gpu(SIMCUDA_LAG=10**9)
def test_calls_queued_behind_the_failure_neither_overwrite_it_nor_get_the_blame():
    watcher, bad, worse = Watcher("test"), cuda([3]), cuda([77])

    def carry_on():
        zeros(3)[bad]
        zeros(3)[worse]
        wrap_the_ring(2)

    assert recorded(watcher, carry_on).bad_values == [3]


@simulated
@pytest.mark.parametrize("laps", [0, 1, 3])
@on_gpu(SIMCUDA_LAG=10**9)
def test_nobody_is_accused_when_an_unseen_kernel_fails(laps):
    watcher, table, bad = Watcher("test"), zeros(3), cuda([50] * 7)
    wrap_the_ring(laps)
    fail_unseen()
    for size in range(1, 8):  # these never reach the GPU, and their slots have held other calls' values
        table[bad[:size]]
    assert recorded(watcher) is None
    assert watcher.verdict(context.failure()).last_passed.site.code == "table.index_select(0, index)"


@simulated
@on_gpu
def test_a_call_that_the_host_refused_is_not_accused():
    watcher = Watcher("test")
    with pytest.raises(RuntimeError, match="dtype"):
        zeros(3).scatter_add(0, cuda([9]), cuda([1]))
    assert recorded(watcher, fail_unseen) is None


@simulated
@pytest.mark.parametrize(("code", "accused"), [(700, True), (710, False)])
@on_gpu
def test_a_kernel_without_a_check_can_explain_a_later_illegal_access_but_no_assert(code, accused):
    watcher = Watcher("test")
    torch.ops.aten.embedding_dense_backward(zeros(1, 2), cuda([5]), 5, -1, False)
    zeros(3)[cuda([0])]
    finding = recorded(watcher, lambda: fail_unseen(code))
    assert (finding.unchecked and finding.bad_values == [5]) if accused else finding is None


@simulated
@on_gpu
def test_it_skips_calls_rather_than_wait_for_a_gpu_that_is_a_whole_ring_behind():
    watcher, bad = Watcher("test"), cuda([3])
    wrap_the_ring(0)
    waits = counter("syncs")
    stall()
    wrap_the_ring(2)
    assert watcher.recorder.missed > 100 and counter("syncs") == waits
    assert suspect(watcher) is None
    assert recorded(watcher, lambda: zeros(3)[bad]).bad_values == [3]


@on_gpu
def test_what_is_cleared_or_unrecorded_gives_no_verdict():
    watcher = Watcher("test")
    assert recorded(watcher, lambda: zeros(3)[cuda([3])])
    watcher.reported()
    assert recorded(watcher) is None
    watcher.switch(record=False, guard=False)
    assert watcher.verdict(context.failure()) is None


def _edges():
    edges = zeros(2, 20_000_000, dtype=torch.int64)
    edges[1, 12_345_678] = 1000
    nodes = zeros(1000, dtype=torch.uint8)
    return (lambda: nodes.index_select(0, edges[1])), 1000, [12_345_678]


def _masks():
    masks = zeros(32, 512, 512, dtype=torch.int64)
    masks[:, :9], masks[30, 400, 17] = -100, -1
    scores = zeros(32, 1, 512, 512)
    return (lambda: F.nll_loss(scores, masks)), -1, [30, 400, 17]


def _sliced():
    ids = zeros(2000, 2100, dtype=torch.int64)[:, :2000].T
    ids[1999, 1500] = 7
    table = zeros(7, dtype=torch.uint8)
    return (lambda: table[ids]), 7, [1999, 1500]


def _expanded():
    index = zeros(100_000, 1, dtype=torch.int64)
    index[77_777] = 4
    source, result = zeros(1, 1).expand(100_000, 100), zeros(4, 100)
    return (lambda: result.scatter_add_(0, index.expand(-1, 100), source)), 4, [77_777, 0]


class Measuring(Watcher):
    def before(self, *arguments):
        torch.cuda.reset_peak_memory_stats()
        held, launches, copied = torch.cuda.memory_allocated(), counter("launches"), counter("bytes_to_host")
        result = super().before(*arguments)
        self.scratch = torch.cuda.max_memory_allocated() - held
        self.launches, self.copied = counter("launches") - launches, counter("bytes_to_host") - copied
        return result


@simulated
@pytest.mark.parametrize("build", ["_edges", "_masks", "_sliced", "_expanded"])
@on_gpu
def test_a_large_argument_is_reduced_on_the_device_and_still_gives_an_exact_position(build):
    call, value, position = globals()[build]()
    watcher = Measuring("test")
    finding = recorded(watcher, call)
    assert (finding.bad_values, finding.bad_positions, finding.bad_count) == ([value], [position], None)
    assert watcher.scratch <= 16 * MB and watcher.launches <= 12 and watcher.copied <= 256


@simulated
@on_gpu
def test_an_expanded_index_is_copied_once_and_counted_in_full():
    watcher, index = Measuring("test"), cuda([[0], [1]])
    call = lambda: zeros(4, 50).gather(0, index.expand(2, 50))  # noqa: E731

    def twice():  # the second call reuses what the first found of its caller
        for index[1, 0] in (1, 4):
            call()

    finding = recorded(watcher, twice)
    assert (finding.bad_count, finding.tensors[0].shape, finding.bad_positions[0]) == (50, [2, 50], [1, 0])
    assert (watcher.scratch, watcher.launches, watcher.copied) == (0, 0, 16)


@pytest.mark.parametrize("transposed", [False, True])
@on_gpu
def test_a_repeated_call_with_two_checks_of_one_argument(transposed):
    watcher, weights = Watcher("test"), zeros(3, 3) + 1

    def sample():
        for weights[1] in (1, 1, 0):
            (weights.T.contiguous().T if transposed else weights).multinomial(1)

    finding = recorded(watcher, sample)
    assert (finding.valid.kind, finding.bad_positions, finding.runs) == ("row_total", [[1]], 2)


def _in_thread(call):
    errors = []

    def run():
        try:
            call()
        except RuntimeError as error:
            errors.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    if errors:
        raise errors[0]


def _under(manager):
    def run(call):
        with manager():
            call()

    return run


SETTINGS = {
    "thread": _in_thread,
    "stream": _under(lambda: torch.cuda.stream(torch.cuda.Stream())),
    "inference_mode": _under(torch.inference_mode),
    "autocast": _under(lambda: torch.autocast("cuda")),
    "default_device": _under(lambda: torch.device("cuda")),
}


@in_each_mode
@pytest.mark.parametrize("setting", SETTINGS)
@on_gpu
def test_it_works_in_any_setting(setting, mode):
    watcher = watching(mode)

    def call(label):
        F.cross_entropy(zeros(2, 3), F.one_hot(cuda([0, 1]), 2)[0] * label)

    SETTINGS[setting](lambda: call(1))  # the ring is made here
    call(1)
    finding = caught(watcher, lambda: SETTINGS[setting](lambda: call(3)))
    assert (finding.call, finding.bad_values, finding.site.function) == ("cross_entropy", [3], "call")


@on_gpu
def test_threads_that_record_at_once_do_not_spoil_each_others_entries():
    watcher = Watcher("test")

    def work(rows):
        table, index = zeros(rows), cuda([rows - 1] * rows)
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(300):
                table.index_select(0, index)

    threads = [threading.Thread(target=work, args=[rows]) for rows in (3, 900, 5000, 14_000)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (suspect(watcher), watcher.problem) == (None, None)
    assert recorded(watcher, lambda: zeros(3)[cuda([3])]).bad_values == [3]


@simulated
@in_each_mode
@on_gpu(SIMCUDA_DEVICES=2)
def test_the_second_device_alone_starts_nothing_on_the_first(mode):
    with torch.cuda.device(1):
        table, good, bad = zeros(3), cuda([0]), cuda([3])
        watcher = watching(mode)
        table[good]
        assert caught(watcher, lambda: table[bad]).device == "cuda:1"
        assert context.used_devices() == [1]


@simulated
@on_gpu(SIMCUDA_DEVICES=2)
def test_a_device_that_is_not_the_current_one():
    watcher = Watcher("test")
    zeros(3)[cuda([0])]
    index = cuda([[0], [3]]).to("cuda:1").expand(2, 2)
    finding = recorded(watcher, lambda: zeros(3, 2, device="cuda:1").gather(0, index))
    assert (finding.device, finding.bad_positions) == ("cuda:1", [[1, 0], [1, 1]])


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(4, 2)

    def forward(self, ids):
        return self.table(ids)


@simulated
@in_each_mode
@on_gpu(SIMCUDA_DEVICES=2)
def test_data_parallel(mode):
    watcher, net = watching(mode), torch.nn.DataParallel(Lookup().cuda())
    finding = caught(watcher, lambda: net(cuda([0, 1, 2, 4])))
    assert (finding.device, finding.bad_values, finding.site.code) == ("cuda:1", [4], "return self.table(ids)")


@in_each_mode
@pytest.mark.parametrize("order", [1, 2])
@on_gpu
def test_a_call_made_by_autograd_belongs_to_the_line_that_started_it(order, mode):
    watcher, index, weights = watching(mode), cuda([0, 1]), zeros(3, requires_grad=True)
    loss = weights.gather(0, index).pow(3).sum()
    if order == 2:
        loss = torch.autograd.grad(loss, weights, create_graph=True)[0].sum()
    index.data[1] = 3

    def learn():
        loss.backward()

    finding = caught(watcher, learn)
    assert (finding.site.code, finding.bad_values) == ("loss.backward()", [3])
    assert finding.backward == {1: "GatherBackward0", 2: "ScatterAddBackward0"}[order]


class Shifted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad[cuda([1, 2, 3])]


@in_each_mode
@on_gpu
def test_a_hand_written_backward_is_the_site(mode):
    finding = caught(watching(mode), Shifted.apply(zeros(3, requires_grad=True)).sum().backward)
    assert (finding.site.code, finding.backward) == ("return grad[cuda([1, 2, 3])]", "ShiftedBackward")


@simulated
@on_gpu
def test_the_indices_that_pooling_made_itself_cost_nothing():
    Watcher("test")
    for pool in (F.max_pool2d, F.adaptive_max_pool2d, F.max_pool3d):
        pool(zeros(1, 4, 8, 8, requires_grad=True), 2).sum().backward()
    assert counter("bytes_to_host") == 0


@in_each_mode
@on_gpu
def test_no_gpu_memory_is_held_even_after_an_error(mode):
    gc.disable()
    watcher, errors, storages = watching(mode), [], []

    def fresh(tensor):
        storages.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    F.cross_entropy(fresh(zeros(1, 3, 2)), fresh(cuda([[0, 1]])))
    with contextlib.suppress(RuntimeError):
        F.cross_entropy(fresh(zeros(1, 3)), fresh(cuda([0 if mode == "recorder" else 3])))
    try:
        torch.scatter_add(fresh(zeros(3)), 0, fresh(cuda([9])), fresh(cuda([1])))
    except RuntimeError as error:
        errors.append(error)  # as IPython keeps the last traceback
    assert errors and bool(watcher.stops.found.stopped) == (mode != "recorder")
    assert [storage() for storage in storages] == [None] * 7
    assert torch.cuda.memory_allocated() == 0
