"""Protection stops what would kill the GPU, with all the evidence, and nothing else."""

import contextlib
import gc
import pickle
import sys
import threading
import traceback
import warnings

import pytest
import torch
import torch.nn.functional as F

from cudadoc.capture import callers, context, stops
from cudadoc.capture.errors import StoppedCallError
from cudadoc.capture.evidence import findings, verdict, violation
from cudadoc.capture.watcher import Watcher
from cudadoc.explain import diagnose
from cudadoc.program.source import frames
from cudadoc.support import faults
from tests.capture.forks import counter, fail_unseen, on_gpu
from tests.capture.rules.calls import ASSERTED, OTHERS, assert_matches, make
from tests.capture.watching import caught, cuda, in_each_mode, recorded, stopped, watching, zeros

pytestmark = pytest.mark.colab
simulated = pytest.mark.simulated


def protecting():
    return Watcher("test", protect=True)


def bad_lookup():
    return F.embedding(cuda([1, 3]), zeros(3, 2))


def reports_of(watcher, raised=None):
    return [diagnosis.report for diagnosis in diagnose.alive(watcher, raised)]


@on_gpu
def test_every_call_that_asserts_is_stopped():
    watcher = protecting()
    for bad in [*ASSERTED.values(), OTHERS["renorm"], OTHERS["lengths"]]:
        finding = stopped(watcher, lambda bad=bad: make(bad, "cuda"))
        assert_matches(finding, bad)
        assert (finding.evidence, finding.device, finding.unchecked) == ("protected", "cuda:0", False)


@on_gpu
def test_the_library_frames_leave_out_those_that_only_pass_the_call_on():
    lookup = torch.no_grad()(torch.nn.Embedding(3, 2).cuda().__call__)
    finding = stopped(protecting(), lambda: lookup(cuda([3])))
    assert [frame.function.rpartition(".")[2] for frame in finding.frames] == ["forward", "embedding"]


@on_gpu
def test_the_error_is_torchs_own_kind_and_ends_at_the_failing_call():
    protecting()

    class Rows:  # a `for` loop ends quietly at an IndexError
        def __getitem__(self, number):
            return zeros(3)[cuda([number])]

    with pytest.raises(getattr(torch, "AcceleratorError", RuntimeError), match="device-side assert") as raised:
        list(Rows())

    error = raised.value
    assert not isinstance(error, IndexError) and not context.is_fatal(error) and error.error_code == 710
    assert str(error).startswith("Indexing got index 3, but dimension 0 has size 3") and error.__context__ is None
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
    if sys.version_info >= (3, 11) and torch.__version__ >= "2.7":
        assert not [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frames.is_own(frame.f_code)]
        assert traceback.extract_tb(error.__traceback__)[-1].line == "return zeros(3)[cuda([number])]"


def outcome(call):
    try:
        return call().tolist()
    except Exception as error:
        return type(error), str(error)


def deterministic(call):
    torch.use_deterministic_algorithms(True)
    try:
        return call()
    finally:
        torch.use_deterministic_algorithms(False)


@on_gpu
def test_a_bad_call_that_the_gpu_would_survive_is_as_without_cudadoc():
    target = zeros(3)
    calls = [
        lambda: F.embedding(torch.tensor([3]), torch.zeros(3, 2)),
        lambda: torch.zeros(3)[torch.tensor([3])],
        lambda: F.embedding(torch.tensor([3]), zeros(3, 2)),  # mixed devices
        lambda: F.cross_entropy(torch.zeros(1, 3), cuda([3])),
        lambda: torch.zeros(3)[cuda([3])],
        lambda: target.scatter_add_(0, cuda([9]), cuda([1])),  # a wrong dtype
        lambda: F.cross_entropy(zeros(1, 3), cuda([3], torch.int32)),
        lambda: zeros(3, 3).gather(0, cuda([9])),  # a wrong shape
        lambda: zeros(3).index_select(4, cuda([9])),
        lambda: deterministic(lambda: zeros(3).index_add(0, cuda([-1]), zeros(1) + 1)),
        lambda: deterministic(lambda: zeros(3).index_copy(0, cuda([-3]), zeros(1) + 1)),
        lambda: deterministic(lambda: zeros(3).scatter_add(0, cuda([-1]), zeros(1) + 1)),
        lambda: deterministic(lambda: zeros(3).scatter(0, cuda([-1]), zeros(1) + 1, reduce="add")),
        lambda: deterministic(lambda: zeros(3).scatter_reduce(0, cuda([-1]), zeros(1) + 1, "sum")),
        lambda: deterministic(lambda: zeros(3).scatter_reduce_(0, cuda([-3]), zeros(1) + 1, "mean")),
        lambda: F.one_hot(cuda([-3, -3])),
        lambda: F.embedding_bag(cuda([0, 1]), zeros(2, 1) + 1, cuda([-1, 1]), mode="sum"),
        lambda: F.embedding_bag(cuda([0, 1]), zeros(2, 1) + 1, cuda([0, 9]), mode="sum", include_last_offset=True),
    ]
    if torch.__version__ < "2.14":
        calls.append(lambda: torch.normal(zeros(1), cuda([-1.0])))
    plain = [outcome(call) for call in calls]
    assert context.failure() is None
    watcher = protecting()

    assert [outcome(call) for call in calls] == plain
    assert reports_of(watcher) == [] and watcher.problem is None
    for call in [
        lambda: zeros(3).index_add(0, cuda([-4]), zeros(1)),
        lambda: zeros(3).scatter_reduce(0, cuda([-4]), zeros(1), "sum"),
        lambda: zeros(3).scatter_reduce(0, cuda([-1]), zeros(1), "sum", include_self=False),
        lambda: zeros(3).scatter_reduce(0, cuda([-1]), zeros(1), "amax"),
        lambda: zeros(3).scatter(0, cuda([-1]), zeros(1), reduce="multiply"),
        lambda: zeros(3).scatter(0, cuda([-1]), 1.0, reduce="add"),
    ]:
        assert stopped(watcher, lambda call=call: deterministic(call))


# Each takes `v`, which picks the first of its arguments for a call with valid values, and the second for a bad one.
REFUSED = [
    lambda v: v(zeros(3) + 1, zeros(3)).multinomial(5),
    lambda v: cuda([1.0, v(1, -1)]).multinomial(0),
    lambda v: torch.multinomial(cuda([1.0, v(1, -1)]), 1, out=zeros(1)),
    lambda v: cuda([1.0, v(1, -1)]).multinomial(1, generator=torch.Generator()),
    lambda v: zeros(3).bernoulli_(cuda([v(0.0, 2.0)] * 2)),
    lambda v: torch.poisson(cuda([v(1.0, -1.0)]), torch.Generator()),
    lambda v: zeros(3).masked_scatter(cuda([True, v(False, True), False]), cuda([1])),
    lambda v: zeros(2, 3).masked_scatter_(cuda([v(False, True)] * 3), torch.zeros(1)),
    lambda v: F.embedding_bag(cuda([v(0, 9)]), zeros(2, 1), torch.tensor([0])),
    lambda v: F.embedding_bag(cuda([0]), zeros(2, 1), cuda([0, v(1, 5)]), mode="sum", per_sample_weights=cuda([1])),
    lambda v: torch.repeat_interleave(cuda([[1, v(1, -1)]]), output_size=2),
    lambda v: torch.segment_reduce(zeros(3), "median", lengths=cuda([3, v(0, -1)]), unsafe=True),
    lambda v: zeros(2, 3)[cuda([True, False, True]), cuda([v(0, 3)])],
    lambda v: zeros(2, 3)[cuda([0, v(0, 3)]), cuda([0, 1, 2])],
    lambda v: zeros(3).index_put((cuda([v(0, 3)]),), zeros(2)),
    lambda v: zeros(1).expand(3).index_add_(0, cuda([v(0, 3)]), zeros(1)),
    lambda v: (both := zeros(3)).index_copy_(0, cuda([v(0, 3)]), both[:1]),
    lambda v: zeros(3).index_fill(0, cuda([[v(0, 3)]]), 1),
    lambda v: zeros(3).index_reduce(0, cuda([v(0, 3)]), zeros(1), "sum"),
    lambda v: zeros(3).index_select(0, cuda([[v(0, 3)]])),
    lambda v: zeros(3).take(cuda([v(0, 3)], torch.int32)),
    lambda v: zeros(3).put_(cuda([v(0, 3)]), zeros(2)),
    lambda v: F.embedding(cuda([v(0, 3)], torch.uint8), zeros(3, 2)),
    lambda v: F.max_unpool2d(zeros(1, 1, 2), cuda([[[v(0, 99)]]]), 2),
    lambda v: F.nll_loss(zeros(1, 3), cuda([v(0, 3)]), weight=zeros(2)),
    lambda v: F.multi_margin_loss(zeros(2, 3), cuda([v(0, 3)])),
    lambda v: F.binary_cross_entropy(cuda([v(0.0, 2.0)]), torch.zeros(1)),
]
if torch.__version__ >= "2.14":  # earlier versions check the values on the host
    REFUSED.append(lambda v: torch.normal(zeros(3), cuda([v(1.0, -1.0)] * 2)))


@on_gpu
def test_a_call_that_torch_refuses_gets_torchs_error_whatever_its_values():
    errors = [outcome(lambda call=call: call(lambda valid, _: valid)) for call in REFUSED]
    watcher, drawn = protecting(), torch.cuda.get_rng_state()
    for call, error in zip(REFUSED, errors, strict=True):
        assert type(error) is tuple and outcome(lambda call=call: call(lambda _, bad: bad)) == error
    assert watcher.stops.found.stopped is None and context.failure() is None
    assert torch.equal(torch.cuda.get_rng_state(), drawn)


def filling(old, new):
    """A pinned tensor that a queued copy is about to fill."""
    return torch.tensor(old).pin_memory().copy_(cuda(new), non_blocking=True)


@in_each_mode
@on_gpu
def test_a_pinned_argument_is_judged_as_the_gpu_will_get_it(mode):
    watcher, table = watching(mode), torch.arange(6.0, device="cuda").view(2, 3)
    assert table[filling([9], [1])].tolist() == table[torch.tensor([False, True])].tolist() == [[3, 4, 5]]
    assert table[torch.tensor([False, True]), filling([9], [2])].tolist() == [5]
    assert table.index_put((filling([9], [1]),), table[0]).tolist() == [[0, 1, 2]] * 2
    assert zeros(1).bernoulli_(filling([9.0], [1.0])).tolist() == [1]
    assert caught(watcher, lambda: table[filling([0], [7])]).bad_values == [7]


@on_gpu
def test_a_stopped_call_writes_nothing_and_draws_nothing():
    watcher, target, out = protecting(), zeros(3), zeros(2)
    before = torch.cuda.get_rng_state(), target._version
    stopped(watcher, lambda: target.index_add_(0, cuda([0, 3]), zeros(2) + 1))
    stopped(watcher, lambda: torch.gather(target + 1, 0, cuda([0, 3]), out=out))
    stopped(watcher, lambda: target.bernoulli_(cuda([1.0, 1.0, 2.0])))
    assert target.tolist() + out.tolist() == [0] * 5
    assert torch.equal(torch.cuda.get_rng_state(), before[0])


@on_gpu
def test_float16_weights_whose_sum_overflows():
    watcher, weights = protecting(), cuda([[1, 1], [60_000, 60_000]], torch.float16)
    weights.multinomial(1), weights.multinomial(2), weights.float().multinomial(2, replacement=True)
    finding = stopped(watcher, lambda: weights.multinomial(2, replacement=True))
    assert (finding.valid.kind, finding.bad_positions) == ("row_sum", [[1]])


@simulated
@on_gpu
def test_an_unchecked_read_goes_on_with_one_warning_for_each_cell():
    def loss():
        return F.ctc_loss(zeros(4, 2, 3), cuda([[3, 1], [1, 2]]), [4, 4], [2, 2]).item()

    plain, watcher = loss(), protecting()
    for _ in ("one cell", "the next"):
        watcher.begin()
        assert [loss(), loss()] == [plain] * 2
        (report,) = reports_of(watcher)
        assert (report.finding.unchecked, report.finding.bad_values, report.finding.runs) == (True, [3], 0)
        assert str(report).count("Warning: ctc_loss got label 3") == 1
    loss()
    stopped(watcher, bad_lookup)
    assert [report.finding.call for report in reports_of(watcher)] == ["ctc_loss", "embedding"]
    loss()
    assert recorded(watcher, lambda: fail_unseen(700)).call == "ctc_loss"
    assert watcher.verdict(RuntimeError("device-side assert triggered")).evidence is None


@simulated
@on_gpu
def test_other_calls_that_no_kernel_checks_get_a_warning():
    watcher = protecting()
    for name in {"embedding_grad", "pool_grad", "grouped_mm"} & set(OTHERS):
        make(OTHERS[name], "cuda")
        found = watcher.stops.take()
        assert_matches(found.warning.finding, OTHERS[name])
        assert found.warning.finding.unchecked and found.stopped is None


@on_gpu
def test_the_evidence_is_whole_at_any_size():
    watcher = protecting()
    masks = zeros(40, 256, 256, dtype=torch.int64).transpose(1, 2)  # several pieces, and strided
    masks[1, 2, 3:5], masks[39, 200, 7], masks[:, 9] = 255, -1, -100
    finding = stopped(watcher, lambda: F.nll_loss(zeros(40, 1, 256, 256), masks))
    assert (finding.bad_count, finding.bad_values, finding.position_values) == (3, [-1, 255], [255, 255, -1])
    assert finding.bad_positions == [[1, 2, 3], [1, 2, 4], [39, 200, 7]]
    assert (finding.spread.minimum, finding.spread.maximum, finding.spread.distinct) == (-1, 255, 3)
    assert (finding.picture.kind, finding.picture.bad_planes, len(finding.picture.windows)) == ("mask", 2, 2)

    index = zeros(50_000, 1, dtype=torch.int64)
    index[7] = 4
    source = zeros(1, 1).expand(50_000, 100)
    finding = stopped(watcher, lambda: zeros(4, 100).scatter_add_(0, index.expand(-1, 100), source))
    assert (finding.bad_count, finding.bad_positions) == (100, [[7, 0]])
    assert sum(bar.count for bar in finding.picture.bars if bar.state == "bad") == 100


@on_gpu
def test_a_gpu_too_full_for_a_probe_is_still_protected():
    def too_full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    watcher, verdict._extremes, index = protecting(), too_full, zeros(40_000, dtype=torch.int64)
    zeros(3)[index]
    index[5] = 3
    assert stopped(watcher, lambda: zeros(3)[index]).bad_positions == [[5]]


@on_gpu(CUDADOC_DEBUG=0)
def test_no_fault_after_the_verdict_lets_the_call_go_ahead():
    from cudadoc.capture import modes

    def broken(*_):
        raise ZeroDivisionError("on purpose")

    watcher = protecting()
    parts = [(findings, "sketch"), (findings, "_spread"), (violation, "_whole"), (stops, "locate")]
    parts += [(stops, "finding_headline"), (modes, "refusal"), (modes.gpu, "as_enforced"), (stops, "evidence_of")]
    for guard in (False, True):
        watcher.switch(record=True, guard=guard)
        for module, name in parts:
            watcher.stops.take()
            with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="embedding got"):
                patch.setattr(module, name, broken)
                bad_lookup()
            assert context.failure() is None and "on purpose" in faults.recent()[-1]
            assert name == "evidence_of" or watcher.stops.found.stopped.finding.bound == 3
            assert name != "sketch" or watcher.stops.found.stopped.finding.bad_values == [3]


@contextlib.contextmanager
def sync_debug_mode(level):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it is a prototype
        torch.cuda.set_sync_debug_mode(level)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield
    torch.cuda.set_sync_debug_mode(0)


@contextlib.contextmanager
def process_group(ranks=2):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    yield
    torch.distributed.destroy_process_group()


@on_gpu
def test_a_process_group_of_one_rank_is_protected():
    watcher = protecting()
    with process_group(ranks=1):
        assert stopped(watcher, bad_lookup).bad_values == [3]


@simulated
@pytest.mark.parametrize("reason", ["under set_sync_debug_mode", "in a process group"])
@on_gpu
def test_where_it_may_not_wait_it_records(reason):
    def setting():
        return process_group() if "group" in reason else sync_debug_mode("warn")

    watcher, table, good, bad, many = protecting(), zeros(3), cuda([2]), cuda([3]), zeros(40_000, dtype=torch.int64)
    with setting():
        waits = counter("syncs")
        table[good], table[many]
        assert counter("syncs") == waits
        assert f"Protection cannot wait for the GPU {reason}" in watcher.describe()[0]
        assert context.failure() is None
        watcher.all_well()
    assert "protection on" in watcher.describe()[0] and f"2 calls {reason}" in watcher.describe()[1]
    stopped(watcher, lambda: table[bad])
    with setting():
        finding = recorded(watcher, lambda: table[bad])
    assert (finding.evidence, finding.bad_values, finding.runs) == ("recorded", [3], 3)


@on_gpu
def test_the_guard_still_checks_under_sync_debug_mode_and_says_nothing():
    watcher, table, good, bad = Watcher("test", guard=True), zeros(3), cuda([2]), cuda([3])
    for level in ("warn", "error"):
        with sync_debug_mode(level):
            table[good]
            with pytest.raises(IndexError):
                table[bad]
            assert torch.cuda.get_sync_debug_mode() and watcher.stops.take().stopped.finding.bad_values == [3]


@on_gpu
def test_a_graph_capture_is_left_alone_and_counted():
    watcher, table, index = protecting(), cuda([5.0, 6.0]), cuda([0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        picked = table[index]
    index += 1
    graph.replay()
    assert picked.tolist() == [6] and "1 call in a CUDA graph capture" in watcher.describe()[1]
    with torch.cuda.stream(torch.cuda.Stream()):
        stopped(watcher, bad_lookup)


@on_gpu
def test_swallowed_stops_and_those_of_other_threads_are_reported():
    def swallow():
        with contextlib.suppress(RuntimeError):
            bad_lookup()

    watcher = protecting()
    watcher.begin()
    swallow(), swallow()
    (report,) = reports_of(watcher)
    assert report.error.type == "StoppedCallError" and "device-side assert" in report.error.message
    assert "something caught it" in report.notes[0] and "2 calls were stopped" in report.notes[1]
    assert reports_of(watcher) == []

    (thread := threading.Thread(target=swallow)).start()
    thread.join()
    watcher.begin()
    (report,) = reports_of(watcher)
    assert "before this cell began" in report.notes[0] and report.finding.site.function == "bad_lookup"

    with pytest.raises(StoppedCallError) as raised:
        bad_lookup()
    assert reports_of(watcher, raised.value)[0].notes == []


@simulated
@on_gpu
def test_a_foreign_assert_is_no_stop_and_no_fault():
    watcher, table, bad = protecting(), zeros(3), cuda([3])
    fail_unseen()
    with pytest.raises(RuntimeError) as raised:
        table[bad].sum().item()
    report = diagnose.lost(watcher, context.failure(), raised.value, {}).report
    assert context.is_fatal(raised.value) and (report.finding, watcher.stops.found.stopped, watcher.problem) == (
        None,
        None,
        None,
    )
    assert all(unseen in report.notes[0] for unseen in ("Triton", "sparse", "scaled grouped matmul"))


@simulated
@on_gpu
def test_a_call_that_passes_waits_once_walks_no_frames_and_is_counted_by_table():
    watcher, walk, callers.Callers._walk = protecting(), callers.Callers._walk, None
    users, items, good = torch.nn.Embedding(3, 2).cuda(), torch.nn.Embedding(3, 2).cuda(), cuda([2])
    waits = counter("syncs")
    for _ in range(4):
        users(good), items(good), items(good)
    assert counter("syncs") - waits == 12 and watcher.problem is None
    assert watcher.describe()[-1].startswith("12 checks") and "12 waits took" in watcher.describe()[-1]
    callers.Callers._walk = walk
    assert stopped(watcher, lambda: users(good + 1)).runs == 4


@on_gpu
def test_neither_a_stop_nor_its_report_holds_gpu_memory():
    def trial(call):
        _on_the_stack = zeros(9)
        call()

    def in_backward():
        loss = zeros(3, requires_grad=True).index_select(0, index := cuda([0])).sum()
        index.data += 3
        with torch.autograd.set_multithreading_enabled(False):  # or its thread lets go a moment later
            loss.backward()

    gc.disable()
    watcher = protecting()
    calls = [lambda bad=bad: make(bad, "cuda") for bad in ASSERTED.values()]
    calls += [lambda call=call: call(lambda _, bad: bad) for call in REFUSED]
    calls += [in_backward, lambda: torch.vmap(F.embedding)(cuda([[0], [3]]), zeros(2, 3, 1))]
    for guard in (False, True):
        watcher.switch(record=True, guard=guard)
        for number, call in enumerate(calls):
            with contextlib.suppress(RuntimeError, IndexError, ValueError):
                trial(call)
            assert torch.cuda.memory_allocated() == 0, number
    assert watcher.stops.found.stopped


@on_gpu
def test_switching_and_closing_leave_other_threads_alone():
    def work():
        while not (errors or done):
            try:
                F.embedding(ids, table), F.one_hot(ids, 3), table[ids], torch.zeros(1).pin_memory()
            except Exception as error:
                errors.append(error)

    table, ids, errors, done = zeros(3, 2), zeros(64, dtype=torch.int64), [], False
    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for _ in range(20):
        with contextlib.closing(protecting()) as watcher:
            for record, guard, protect in [(True, False, False), (False, False, True), (True, True, True)] * 2:
                watcher.switch(record, guard, protect)
                table[ids]
            watcher.switch(record=True, guard=False, protect=False)
    done = True
    for thread in threads:
        thread.join()
    assert errors == [] and context.failure() is None


@on_gpu
def test_without_the_recorder_there_is_no_interception():
    watcher = Watcher("test", record=False, protect=True)
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::embedding", "BackendSelect")
    assert "protection and the recorder off" in watcher.describe()[0]
