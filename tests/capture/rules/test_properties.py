"""Each rule rejects exactly what torch rejects, on generated arguments.

The CPU's kernels are the reference: they raise where a GPU would assert. The last tests cover where the two differ.
"""

import contextlib
import itertools
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from cudadoc.capture.errors import BadValueError
from cudadoc.capture.evidence import verdict
from cudadoc.capture.watcher import Watcher

aten = torch.ops.aten
sizes = st.integers(1, 4)
shapes = st.lists(sizes, min_size=1, max_size=3)
ODD = [math.nan, math.inf, -math.inf, -0.0, -1e-30, 1.0000001, -1.0, 3.0]


@pytest.fixture(scope="module")
def watcher():
    with contextlib.closing(Watcher("test", guard=True)) as watcher:
        yield watcher


def tensor(draw, shape, good, doubtful, dtype=torch.int64):
    """Mostly good values and up to two doubtful ones, in one of several memory layouts."""
    values = draw(st.lists(good, min_size=math.prod(shape), max_size=math.prod(shape)))
    for _ in range(draw(st.integers(0, 2)) if values else 0):
        values[draw(st.integers(0, len(values) - 1))] = draw(st.sampled_from(doubtful))
    result = torch.tensor(values, dtype=dtype).view(shape)
    layout = draw(st.sampled_from(["dense", "transposed", "strided", "expanded"])) if shape and values else "dense"
    if layout == "transposed":
        return result.transpose(0, -1).contiguous().transpose(0, -1)
    if layout == "strided":
        return torch.stack([result, torch.full_like(result, 99)], -1)[..., 0]
    return result[..., :1].expand(shape) if layout == "expanded" else result


def indices(draw, shape, size, dtype=torch.int64):
    return tensor(draw, shape, st.integers(0, size - 1), [-size - 1, -size, -1, size, size + 1, -100, 255], dtype)


def reals(draw, shape):
    dtype = draw(st.sampled_from([torch.float32, torch.float64]))
    return tensor(draw, shape, st.sampled_from([0.0, 0.25, 1.0]), ODD, dtype)


def table_and_dim(draw):
    shape = draw(shapes)
    return torch.zeros(shape), draw(st.integers(-len(shape), len(shape) - 1))


def embedding(draw):
    rows = draw(sizes)
    ids = indices(draw, draw(st.lists(st.integers(0, 3), max_size=3)), rows, draw(integer_types))
    options = {"padding_idx": draw(st.sampled_from([None, 0, -1])), "max_norm": draw(st.sampled_from([None, 1.0]))}
    return lambda: F.embedding(ids, torch.zeros(rows, 2), **options)


def embedding_renorm(draw):
    ids = indices(draw, draw(shapes), rows := draw(sizes))
    return lambda: torch.embedding_renorm_(torch.zeros(rows, 2), ids, 1.0, 2.0)


def embedding_bag(draw):
    ids = indices(draw, [count := draw(sizes)], rows := draw(sizes)).contiguous()
    offsets = torch.tensor([0, *sorted(draw(st.lists(st.integers(0, count + 1), max_size=2)))])
    mode, trains = draw(st.sampled_from(["sum", "mean", "max"])), draw(st.booleans())
    return lambda: F.embedding_bag(ids, torch.zeros(rows, 2, requires_grad=trains), offsets, mode=mode)


def along_a_dimension(draw):
    table, dim = table_and_dim(draw)
    index = indices(draw, [draw(st.integers(0, 4))], table.shape[dim])
    source = table.index_select(dim, torch.zeros_like(index))
    calls = {
        "index_select": (),
        "index_add": (source,),
        "index_copy": (source,),
        "index_fill": (1,),
        "index_reduce": (source, "amax"),
    }
    name = draw(st.sampled_from(list(calls)))
    method = name + ("" if name == "index_select" else draw(st.sampled_from(["", "_"])))
    return lambda: getattr(table, method)(dim, index, *calls[name])


def gather_and_scatter(draw):
    table, dim = table_and_dim(draw)
    index = indices(draw, [draw(st.integers(1, size)) for size in table.shape], table.shape[dim])
    source = torch.zeros(index.shape)
    calls = [("gather",), ("scatter", 1), ("scatter_", source), ("scatter_add", source), ("scatter_add_", source)]
    name, *rest = draw(st.sampled_from([*calls, ("scatter_reduce", source, "mean")]))
    return lambda: getattr(table, name)(dim, index, *rest)


def subscript(draw):
    table, key = torch.zeros(draw(shapes)), []
    for size in table.shape:
        kind = draw(st.sampled_from(["index", "index", "slice", "mask", "empty"]))
        if kind == "index":
            key.append(indices(draw, [draw(sizes), 1], size, draw(integer_types)))
        else:
            mask = torch.arange(size) < draw(st.integers(0, 1))
            key.append({"slice": slice(None), "mask": mask, "empty": torch.zeros(0, dtype=torch.int64)}[kind])
    rows = min((len(each) for each in key if torch.is_tensor(each) and each.dim() == 2), default=0)
    key = tuple(each[:rows] if torch.is_tensor(each) and each.dim() == 2 else each for each in key)
    return draw(st.sampled_from([lambda: table[key], lambda: table.__setitem__(key, 1.0)]))


def take_and_put(draw):
    table = torch.zeros(draw(shapes))
    index = indices(draw, draw(shapes), table.numel())
    return draw(st.sampled_from([lambda: table.take(index), lambda: table.put_(index, torch.zeros(index.shape))]))


def one_hot(draw):
    classes = indices(draw, draw(shapes), count := draw(sizes))
    count = draw(st.sampled_from([count, -1]))
    return lambda: F.one_hot(classes, count)


def masked_scatter(draw):
    shape = draw(shapes)
    mask = tensor(draw, shape[draw(st.integers(0, len(shape))) :], st.booleans(), [True], torch.bool)
    source = torch.zeros(draw(st.integers(0, math.prod(shape))))
    return lambda: torch.zeros(shape).masked_scatter(mask, source)


def repeat_interleave(draw):
    repeats = tensor(draw, [draw(sizes)], st.integers(0, 2), [-1, 3])
    size = max(0, int(repeats.sum()) + draw(st.sampled_from([0, 0, 1, -1])))
    if size == repeats.sum() and repeats.cumsum(0).max() > size:
        repeats = repeats.clamp(min=0)  # the CPU would write out of bounds before it met the negative one
    return lambda: torch.repeat_interleave(repeats, output_size=size)


def max_unpool(draw):
    shape = [1, 2, *draw(shapes)]
    where, unpool = indices(draw, shape, math.prod(2 * n for n in shape[2:])), f"max_unpool{len(shape) - 2}d"
    return lambda: getattr(F, unpool)(torch.zeros(shape), where, 2)


def cross_entropy(draw):
    shape, classes = draw(st.lists(sizes, max_size=4)), draw(sizes)
    target, scores = indices(draw, shape, classes), torch.zeros(*shape[:1], classes, *shape[1:])
    options = {
        "ignore_index": draw(st.sampled_from([-100, -1, 0, 255])),
        "reduction": draw(st.sampled_from(["mean", "none"])),
        "label_smoothing": draw(st.sampled_from([0.0, 0.1])),
    }
    return lambda: F.cross_entropy(scores, target, **options)


def nll_loss_backward(draw):
    target, one = indices(draw, [rows := draw(sizes)], classes := draw(sizes)), torch.tensor(1.0)
    return lambda: aten.nll_loss_backward(one, torch.zeros(rows, classes), target, None, 1, -100, one)


def binary_cross_entropy(draw):
    probabilities = reals(draw, shape := draw(shapes))
    target = reals(draw, shape).to(probabilities.dtype)
    return lambda: F.binary_cross_entropy(probabilities, target)


def multi_margin_loss(draw):
    target = indices(draw, [rows := draw(sizes)], classes := draw(sizes))
    return lambda: F.multi_margin_loss(torch.zeros(rows, classes), target)


def multilabel_margin_loss(draw):
    shape = [draw(sizes), draw(sizes)]
    target = tensor(draw, shape, st.integers(0, shape[1] - 1), [-1, shape[1], 255])
    target = target.masked_fill((target < 0).cumsum(1) > 0, -1)  # only the CPU reads past a row's end
    return lambda: F.multilabel_margin_loss(torch.zeros(shape), target)


def multinomial(draw):
    weights = reals(draw, draw(st.lists(sizes, min_size=1, max_size=2)))
    count, replacement = draw(st.sampled_from([(1, False), (3, True)]))
    return lambda: weights.multinomial(count, replacement)


def bernoulli(draw):
    p = reals(draw, draw(shapes))
    return draw(st.sampled_from([p.bernoulli, lambda: torch.empty_like(p).bernoulli_(p)]))


def poisson(draw):
    rates = reals(draw, draw(shapes)).nan_to_num(math.nan, 3.0, -math.inf)  # the CPU never returns from infinity
    return lambda: torch.poisson(rates)


def normal(draw):
    std = reals(draw, draw(shapes))
    mean = draw(st.sampled_from([0.0, torch.zeros_like(std)]))
    return lambda: torch.normal(mean, std)


def assert_async(draw):
    condition = reals(draw, draw(st.sampled_from([[], [1], [1, 1]])))
    return lambda: torch._assert_async(condition)


def lu_unpack(draw):
    pivots = tensor(draw, [rows := draw(sizes)], st.integers(1, rows), [0, -1, rows + 1], torch.int32)
    return lambda: torch.lu_unpack(torch.eye(rows), pivots)


integer_types = st.sampled_from([torch.int64, torch.int32])
FAMILIES = [
    *(embedding, embedding_renorm, embedding_bag, along_a_dimension, gather_and_scatter, subscript, take_and_put),
    *(one_hot, masked_scatter, repeat_interleave, max_unpool, cross_entropy, nll_loss_backward, binary_cross_entropy),
    *(multi_margin_loss, multilabel_margin_loss, multinomial, bernoulli, poisson, normal, assert_async, lu_unpack),
]


def is_stopped(watcher, call, whole_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(verdict, "WHOLE_BYTES", whole_bytes)
        try:
            call()
        except BadValueError:
            return True
    assert watcher.problem is None
    return False


def is_rejected(watcher, call):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(watcher, "devices", frozenset())
        try:
            call()
        except (RuntimeError, IndexError, ValueError):
            return True
    return False


@pytest.mark.parametrize("family", FAMILIES)
def test_a_rule_rejects_what_torch_rejects(watcher, family):
    outcomes = set()

    @given(st.data())
    def compare(data):
        call = family(data.draw)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            outcomes.add(rejected := is_rejected(watcher, call))
            assert is_stopped(watcher, call, verdict.WHOLE_BYTES) == rejected
            assert is_stopped(watcher, call, 0) == rejected  # as a large argument is judged

    compare()
    assert outcomes == {True, False}


offset_lists = st.lists(st.integers(-1, 5), min_size=1, max_size=4)


def _runs_through(offsets, size):
    return all(a <= b for a, b in itertools.pairwise([0, *offsets, size]))


@given(offset_lists)
def test_offsets_which_the_cpu_does_not_check(watcher, offsets):
    bag = lambda: F.embedding_bag(torch.zeros(4).long(), torch.zeros(1, 2), torch.tensor([0, *offsets]))  # noqa: E731
    segments = lambda: torch.segment_reduce(torch.zeros(4), "sum", offsets=torch.tensor([0, *offsets]))  # noqa: E731
    for call in (bag, segments):
        assert is_stopped(watcher, call, verdict.WHOLE_BYTES) != _runs_through(offsets, 4)


@given(st.lists(st.integers(-1, 4), min_size=3, max_size=3), st.integers(0, 3), st.booleans())
def test_ctc_labels_which_the_cpu_does_not_check(watcher, labels, length, as_tensors):
    lengths = [torch.tensor([each]) if as_tensors else [each] for each in (6, length)]
    stopped = is_stopped(watcher, lambda: F.ctc_loss(torch.zeros(6, 1, 4), torch.tensor([labels]), *lengths), 0)
    assert stopped == any(not 0 <= label < 4 for label in labels[:length])


@given(st.data())
def test_each_position_holds_its_value_however_the_argument_is_cut_up(watcher, data):
    from cudadoc.capture.evidence.findings import finding_from
    from cudadoc.capture.evidence.verdict import CallSite, CheckFacts, facts_of, passes
    from cudadoc.capture.rules import Check
    from cudadoc.report import Site

    target = indices(data.draw, data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=3)), 4)
    ignore = data.draw(st.sampled_from([None, -100, 255]))
    check = Check(target, None, "label", "target", "", 0, 3, ignore=ignore)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(verdict, "WHOLE_BYTES", 0)
        patch.setattr(verdict, "_SCRATCH_BYTES", data.draw(st.sampled_from([16, 64, 2**20])))
        parts, geometries = verdict.probe(check)
    bad = {value for value in target.flatten().tolist() if not 0 <= value <= 3 and value != ignore}
    assert passes(check, target.shape, parts, True) == (not bad)
    if bad:
        where = CallSite("", "", Site("", 0))
        finding = finding_from(CheckFacts(*facts_of(check)), parts, geometries, where, "recorded", "cpu", 0).finding
        assert finding.bad_values and set(finding.bad_values) <= bad
        assert [target[tuple(where)].item() for where in finding.bad_positions] == finding.position_values
