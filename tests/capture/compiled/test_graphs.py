"""What is checked before a graph runs. Most of these use CPU tensors; test_notebook.py has the GPU."""

import gc
import inspect
import shutil
import sys
import traceback
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cudadoc import BadValueError
from cudadoc.capture import compiled, intercept
from cudadoc.capture.watcher import Watcher
from cudadoc.program.source import frames
from tests.capture.forks import counter, on_gpu

pytestmark = [pytest.mark.colab, pytest.mark.thorough_on_colab]
TABLE = torch.arange(24.0).view(6, 4)


def ids(*values):
    return torch.tensor(values)


def _masked_labels(x, i):
    labels = i.clone()
    labels[labels == 5] = -100
    labels.masked_fill_(labels == 4, -100)
    return F.cross_entropy(x[:2] * 2, labels)


def _shifted_input(x, i):
    i -= 1
    return F.embedding(i, x)


def _shifted_through_a_view(x, i):
    view = i[1:]
    i.view(2, 1).sub_(3)
    return x[view]


def _written(x, i):
    y = x * 2
    y[:, i] = 0.0
    return y


def _pulled_back(x, i):
    loss, pull_back = torch.func.vjp(lambda x: F.cross_entropy(x[:2], i), x)
    return pull_back(loss)[0]


# The function, indices that are fine, indices that are not, and the call, value and bound to report.
CALLS = {
    "embedding": (lambda x, i: F.embedding(i + 1, x), (0, 4), (0, 5), "embedding", 6, 6),
    "torch.embedding": (lambda x, i: torch.embedding(x * 2, i), (0, 5), (0, 6), "embedding", 6, 6),
    "loss": (lambda x, i: F.cross_entropy(x[:2] @ x.T, i, ignore_index=9), (9, 5), (9, 6), "cross_entropy", 6, 6),
    "pixels": (lambda x, i: F.nll_loss(x.view(1, 12, 2), target=i[None]), (0, 11), (12, 0), "nll_loss", 12, 12),
    "gather": (lambda x, i: (x + 1).gather(dim=-1, index=i[None]), (0, 3), (0, 4), "gather", 4, 4),
    "scatter_": (lambda x, i: x.clone().scatter_(1, i[None], 1.0), (0, 3), (-1, 3), "scatter", -1, 4),
    "index_add": (lambda x, i: x.index_add(0, i, x[:2]), (0, 5), (0, 6), "index_add", 6, 6),
    "index_select": (lambda x, i: torch.index_select(x, 1, i), (0, 3), (0, 4), "index_select", 4, 4),
    "subscript": (lambda x, i: x.view(2, 3, 4)[None, 1, ..., i], (-4, 3), (-5, 3), "index", -5, 4),
    "assignment": (_written, (0, 3), (4, 3), "index_put", 4, 4),
    "take": (lambda x, i: x.take(i), (0, 23), (0, 24), "take", 24, 24),
    "two lookups": (lambda x, i: x[torch.arange(0, 9, 3)[i]], (0, 1), (0, 2), "index", 6, 6),
    "a float column": (lambda x, i: F.embedding(x[:, 0].long()[i], x), (0, 1), (0, 2), "embedding", 8, 6),
    "bags": (lambda x, i: F.embedding_bag(i[None], x), (0, 5), (0, 6), "embedding_bag", 6, 6),
    "offsets": (lambda x, i: F.embedding_bag(i * 0, x, i, mode="sum"), (0, 2), (0, 3), "embedding_bag", 3, None),
    "the kept rows": (lambda x, i: F.embedding(i, x).narrow(0, 1, 1) * 2, (0, 5), (0, 6), "embedding", 6, 6),
    "grad": (lambda x, i: torch.func.grad(lambda x: x[i + 1].sum())(x), (0, 4), (0, 5), "index", 6, 6),
    "vjp": (_pulled_back, (0, 3), (0, 4), "cross_entropy", 4, 4),
    "masked labels": (_masked_labels, (5, 3), (5, 6), "cross_entropy", 6, 4),
    "a changed input": (_shifted_input, (1, 6), (1, 7), "embedding", 6, 6),
    "a changed view": (_shifted_through_a_view, (99, 8), (99, 9), "index", 6, 6),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_bad_value_is_stopped_before_the_graph_runs(watcher, opaque, name):
    function, good, bad, call, value, bound = CALLS[name]
    run = torch.compile(function, backend=opaque, fullgraph=True, dynamic=list(CALLS).index(name) % 2 == 0)
    assert torch.equal(run(TABLE, ids(*good)), function(TABLE, ids(*good)))
    passed = ids(*bad)
    with pytest.raises(BadValueError) as raised:
        run(TABLE, passed)
    finding = watcher.stops.found.stopped.finding
    assert (finding.call, finding.bad_values, finding.bound) == (call, [value], bound)
    assert passed.tolist() == list(bad) and len(opaque.graphs) == 1
    lines, first = inspect.getsourcelines(function)
    assert finding.site.file == __file__ and first <= finding.site.line < first + len(lines)
    assert not finding.site.code.startswith("def ")
    entries = list(traceback.walk_tb(raised.tb))
    own = [frame for frame, _ in entries if frames.is_own(frame.f_code)]
    assert entries[-1][1] == finding.site.line
    assert not own or (sys.version_info < (3, 11) and [frame.f_locals["__tracebackhide__"] for frame in own] == [True])


@torch.library.custom_op("cudadoc_tests::clip", mutates_args=["values"])
def _clip(values: torch.Tensor) -> None:
    values.clamp_(max=5)


def _fixed_by(change):
    def function(x, i):
        change(i)
        return x[i]

    return function


def _unused(x, i):
    return x * x[i].shape[0]


NEVER_REACHED = {
    "a custom operator": _fixed_by(_clip),
    "out=": _fixed_by(lambda i: torch.clamp(i, max=5, out=i)),
    "foreach": _fixed_by(lambda i: torch._foreach_clamp_max_([i.clone(), i], 5)),
    "inplace=True": _fixed_by(lambda i: F.hardtanh(i, 0, 5, True)),
    "a random draw": _fixed_by(lambda i: i.copy_(torch.randint_like(i, 5))),
    ".data": _fixed_by(lambda i: i.data.clamp_(max=5)),
    "a value made from floats": _fixed_by(lambda i: i.copy_((i * 0.1).long())),
    "a branch": lambda x, i: torch.cond(i.max() < 6, lambda: x[i], lambda: x[i * 0]),
    "where": lambda x, i: x[torch.where(i < 6, i, 0)],
    "an empty slice": lambda x, i: x[:0, i],
    "a result that is not used": _unused,
    "a part of the result": lambda x, i: x[i][0] * 2,
    "a call under vmap": lambda x, i: torch.vmap(torch.func.grad(lambda x, i: x[i[None]].sum()), (None, 0))(x, i),
}


@pytest.mark.parametrize("name", NEVER_REACHED)
def test_a_value_that_would_not_be_read_is_never_stopped(watcher, name):
    ran = []

    def backend(module, _):
        return lambda *inputs: ran.append([each.tolist() for each in inputs if each.dtype == torch.long]) or (TABLE,)

    state = torch.get_rng_state()
    torch.compile(NEVER_REACHED[name], backend=backend, fullgraph=True, dynamic=False)(TABLE, ids(0, 9))
    assert len(ran) == 1 and ran[0] in ([[0, 9]], []) and watcher.stops.found.stopped is None
    assert torch.equal(state, torch.get_rng_state())


def test_a_negative_index_that_only_the_backward_of_gather_would_fail_on(watcher, opaque):
    run = torch.compile(lambda x, i: x.gather(1, i[None]), backend=opaque)
    with pytest.raises(BadValueError):
        run(TABLE.clone().requires_grad_(), ids(0, -1))


def test_inputs_that_turn_out_to_share_memory(watcher, opaque):
    @torch.compile(backend=opaque)
    def function(x, changed, read):
        changed.zero_()
        return x[read]

    function(TABLE, ids(9, 9), ids(0, 1))
    shared = ids(9, 9)
    assert torch.equal(function(TABLE, shared, shared[:]), TABLE[[0, 0]])


@on_gpu
def test_an_input_that_another_stream_may_still_be_writing():
    def function(x, i, j):
        first = x[i]
        torch.cuda.current_stream().wait_stream(loading)
        return first + x[j]

    watcher, loading = Watcher("compiled", protect=True), torch.cuda.Stream()
    run = torch.compile(function, backend=lambda *_: lambda *_: (TABLE,), fullgraph=True)
    run(TABLE.cuda(), ids(0).cuda(), ids(9).cuda())
    assert watcher.cost.checks == 1


def _layers(table, ids, caches, lengths):
    hidden = F.embedding(ids, table)
    for cache, length in zip(caches, lengths, strict=True):
        position = torch.arange(1, device="cuda") + length
        length.add_(1)
        cache.index_copy_(0, position, hidden)
        hidden = hidden + table[torch.arange(len(cache), device="cuda")[position]]  # it depends on a lookup
    return hidden


@pytest.mark.simulated
@on_gpu
def test_one_wait_serves_every_layer_and_a_full_cache_is_stopped():
    watcher, run = Watcher("compiled", protect=True), torch.compile(_layers, fullgraph=True)
    caches, lengths = [torch.zeros(size, 4).cuda() for size in (5, 4, 3, 5)], [ids(0).cuda() for _ in range(4)]
    inputs = TABLE.cuda(), ids(1).cuda(), caches, lengths
    run(*inputs)
    before = counter("syncs")
    run(*inputs), run(*inputs)
    assert counter("syncs") - before == 2
    with pytest.raises(RuntimeError, match="cudadoc stopped"):
        run(*inputs)
    finding = watcher.stops.found.stopped.finding
    assert (finding.call, finding.bad_values, finding.bound) == ("index_copy", [3], 3)
    assert [length.item() for length in lengths] == [3] * 4


def _chunk_loss(hidden, head, labels):
    scores = F.linear(hidden.to(head.dtype), head).view(-1, len(head)).float().contiguous()
    loss = F.cross_entropy(input=scores, target=labels.view(-1).to(head.device).contiguous(), reduction="sum")
    return loss * 0.5, (loss.detach(),)


def _accumulate(total, gradient, hidden, head, labels):
    """How unsloth's fused loss takes each chunk of a batch."""
    (found,), (_, (loss,)) = torch.func.grad_and_value(_chunk_loss, (0,), has_aux=True)(hidden, head, labels)
    total.add_(loss)
    gradient[:] = found


@on_gpu
def test_a_loss_that_is_compiled_with_its_gradient():
    def step(function, *labels):
        total, gradient = torch.zeros(()).cuda(), torch.zeros(3, 4).cuda()
        with torch.no_grad():
            function(total, gradient, TABLE[:3].cuda() / 99, TABLE.cuda(), ids(*labels).cuda())
        return total.cpu(), gradient.cpu()

    watcher, run = Watcher("compiled", protect=True), torch.compile(_accumulate, dynamic=True, fullgraph=True)
    torch.testing.assert_close(step(run, 5, -100, 0), step(_accumulate, 5, -100, 0))
    with pytest.raises(RuntimeError, match="cudadoc stopped"):
        step(run, 5, -100, 6)
    finding = watcher.stops.found.stopped.finding
    assert (finding.bad_values, finding.bound, finding.site.function) == ([6], 6, "_chunk_loss")
    assert step(run, 0, 1, 2)[0] > 0


@on_gpu
def test_the_recorder_never_blames_a_row_that_was_cut_off():
    watcher = Watcher("compiled")
    run = torch.compile(lambda x, i, j: x[i][:1] + x[j])
    with pytest.raises(RuntimeError) as raised:
        run(TABLE.cuda(), ids(0, 9).cuda(), ids(0, 7).cuda()).cpu()
    assert watcher.verdict(raised.value).evidence.finding.bad_values == [7]


STATEMENTS = [
    *("b = a.clone()", "b = a[:]", "b = a.view(2, 2).t().reshape(4)", "b = a.contiguous()", "b = a.long()"),
    *("b = a.flip(0)", "a = b + 1", "a = torch.where(a > b, a, b)", "a = a[b % 4]", "a = a.gather(0, b % 4)"),
    *("a += 1", "b[1:].mul_(2)", "a[b > 1] = 0", "b[0] = 3", "a.copy_(b.roll(1))", "a.view(2, 2).clamp_(max=2)"),
    *(
        "b.copy_(torch.randint_like(b, 3))",
        "a.data.add_(1)",
        "torch.add(a, 1, out=b)",
        "b = a.detach()",
        "a = (a * 0.5).long()",
    ),
    "y = y + x[b % 7].sum()",
]
LAST_STATEMENTS = "y = y + torch.embedding(x, a)", "a += 1", "return y + x[a].sum()"


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(STATEMENTS), min_size=2, max_size=6))
def test_what_is_checked_ahead_is_what_the_operator_gets(watcher, monkeypatch, statements):
    variables, seen = {"torch": torch}, {True: [], False: []}
    exec("; ".join(["def function(x, a, b): y = 0", *statements, *LAST_STATEMENTS]), variables)

    def before(operator, rule, checks):
        if rule.call == "embedding":
            seen[operator.endswith("compiled")].append(checks[0].tensor.tolist())

    watcher.before = before
    monkeypatch.setattr(compiled, "_all_pass", lambda *_: False)
    torch.compiler.reset()
    torch.compile(variables["function"], backend="eager")(torch.ones(999, 1), ids(0, 1, 2, 3), ids(3, 3, 0, 1))
    assert len(seen[False]) == 1 and seen[True] in ([], seen[False])
    if not any(word in "".join(statements) for word in ("randint", "out=", "0.5")):
        assert seen[True]


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = torch.nn.Embedding(10, 4), torch.nn.Embedding(8, 4)

    def forward(self, tokens):
        hidden = self.tokens(tokens)
        hidden = hidden + self.positions(torch.arange(hidden.size(1)))
        scores = F.dropout(hidden) @ self.tokens.weight.T
        return F.cross_entropy(scores[:, :-1].reshape(-1, scores.size(-1)), tokens[:, 1:].flatten())


def test_graphs_guards_results_and_random_numbers_are_as_without_it(watcher, opaque):
    def train():
        torch.compiler.reset()
        torch.manual_seed(0)
        opaque.graphs = []
        model = torch.compile(Decoder(), backend=opaque)
        losses = [model(torch.randint(10, (2, length))).item() for length in range(3, 9)]
        return (losses, opaque.graphs, torch.rand(1).item()), model

    compiled.watch(None)
    plain, _ = train()
    compiled.watch(watcher)
    checked, model = train()
    assert checked == plain and len(opaque.graphs) == 2
    with pytest.raises(BadValueError):
        model(torch.zeros(2, 9, dtype=torch.long))
    finding = watcher.stops.found.stopped.finding
    assert (finding.bad_values, finding.site.function, finding.runs) == ([8], "forward", 6)
    assert (
        "self.positions" in finding.site.code
        and watcher.stops.found.stopped.limit_address == model.positions.weight.data_ptr()
    )


def _assigned(x, rows):
    out = x.new_zeros(3, *rows.shape)
    out[1] = rows
    return out


# With the places in a batch of 2 by 4 at which a bad id is read. The table has as many columns as the batch.
CUTS = {
    "table(i)[1:]": {4, 5, 6, 7},
    "table(i)[:, :-1]": {0, 1, 2, 4, 5, 6},
    "F.dropout(table(i) + x[:4]).relu_()[:, 0]": {0, 4},
    "table(i).mT[..., : i.shape[0]]": {0, 1, 4, 5},
    "F.embedding(i, x, padding_idx=3)[:, -1] @ x.T": {3, 7},
    "table(i)[torch.arange(2), torch.arange(2) + 1]": {1, 6},
    "x[(torch.arange(6) // 2)[i]][0]": {0, 1, 2, 3},
    "torch.cat([x[None, :4], table(i)])[:2, 1:].flatten().cumsum(0)[:1]": {1, 2, 3},
    "_assigned(x, table(i))[1, :, 2]": {2, 6},
    "F.cross_entropy(x.T.repeat(2, 1), i.flatten(), reduction='none')[2:4]": {2, 3},
}


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("cut", CUTS)
def test_a_bad_id_is_stopped_just_where_its_row_is_kept(watcher, cut, dynamic):
    function = eval(f"lambda x, i: ({cut.replace('table(i)', 'F.embedding(i, x)')}) * 2")
    run = torch.compile(function, backend=lambda *_: lambda *_: [TABLE], fullgraph=True, dynamic=dynamic)
    stopped = set()
    for place in range(8):
        try:
            run(TABLE, torch.eye(8, dtype=torch.int64)[place].view(2, 4) * 9)
        except BadValueError:
            stopped.add(place)
    assert stopped == CUTS[cut]


def test_it_keeps_no_input_alive(watcher, opaque):
    run = torch.compile(lambda x, i: x[i + 1], backend=opaque)
    inputs = [TABLE.clone(), ids(0, 1)]
    run(*inputs)
    references = [weakref.ref(each) for each in inputs]
    del inputs
    gc.collect()
    assert [each() for each in references] == [None, None]


def test_a_call_that_reaches_the_dispatcher_gets_its_own_line(watcher):
    def function(x):
        print(end="")  # a graph break
        first = x[(x[0] * 0.5).long()]
        return first + x[(x[1] * 1.5).long()]

    with pytest.raises(BadValueError):
        torch.compile(function, backend="aot_eager")(TABLE)
    assert watcher.stops.found.stopped.finding.site.code.startswith("return first")


def test_the_guard_runs_compiled_code_eagerly_but_not_the_branches_of_cond(watcher, opaque):
    run = torch.compile(lambda x: x[(x[0] * 1.5).long()], backend=opaque, fullgraph=True)
    run(TABLE)
    compiled.watch(watcher, eager=True)
    with pytest.raises(BadValueError):
        run(TABLE + 4)
    weight = torch.ones(2, requires_grad=True)
    torch.cond(torch.tensor(True), lambda: weight * 3, lambda: weight * 4).sum().backward()
    assert weight.grad.tolist() == [3, 3]
    compiled.watch(watcher)
    with pytest.raises(IndexError) as raised:  # compiled again, and so unseen
        run(TABLE + 4)
    assert not isinstance(raised.value, BadValueError) and len(opaque.graphs) == 1
    compiled.watch(watcher, eager=True)
    assert torch.export.export(torch.nn.ReLU(), (TABLE,), strict=True).module()(-TABLE).sum() == 0


IN_INDUCTOR = {
    "embedding": lambda x, i: F.embedding(i, x),
    "gather": lambda x, i: x.gather(1, i[None]),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i),
    "index_select": lambda x, i: x.index_select(0, i),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "scatter": lambda x, i: x.scatter(1, i[None], 1.0),
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "take_along_dim": lambda x, i: x.take_along_dim(i[None], 1),
    "index": lambda x, i: torch.where((i < 4)[:, None], x[i], 0),
    "narrow": lambda x, i: F.embedding(i, x).narrow(0, 0, 1) * 2,
    "the kept part": lambda x, i: torch.tensor_split(x[i], 2)[1] * 2,
    "a new dimension": lambda x, i: x[i][None] * 2,
    "columns": lambda x, i: x[i].chunk(2, -1)[0] * 2,
    "behind arithmetic": lambda x, i: (x.index_select(0, i).T + 1).half().unbind(1)[0] * 2,
    "behind a product": lambda x, i: (x[i] @ x)[0] * 2,
    "behind a lookup": lambda x, i: x[(torch.arange(4, device=i.device) // 2)[i]].select(0, 0) * 2,
    "picked": lambda x, i: x[i].index_select(0, i[:1]) * 2,
    "shifted": lambda x, i: F.pad(x[i], (0, 0, 1, -1)) * 2,
    "a returned view": lambda x, i: x[i][:1],
    "one of two alike": lambda x, i: x[i][:1] + (x * 2)[i][1:],
    "smoothing": lambda x, i: torch.full_like(x[:2], 0.25).scatter_(1, i[:, None], 0.5),
    "filled": lambda x, i: (x[:2].clone().fill_(1) / 8).scatter(-1, i[:, None], value=1),
    "not a constant": lambda x, i: (x[:2] * 2).scatter(1, i[:, None], 0.5),
    "not a number": lambda x, i: x.new_zeros(2, 4).scatter(1, i[:, None], src=x[:2, :1]),
    "not each row": lambda x, i: x.new_zeros(3, 4).scatter(1, i[:, None], 0.5),
}
if torch.__version__ < "2.11":
    del IN_INDUCTOR["take_along_dim"]  # it is not checked, and did not always take the index modulo the size


def _all_of_them(x, every):
    return [call(x, every[name]) for name, call in IN_INDUCTOR.items()]


def _outcomes(run, device, failure):
    """For each call and value, the results or "fails"."""

    def outcome(name, value):
        every = {each: ids(0, value if each == name else 1).to(device) for each in IN_INDUCTOR}
        try:
            with intercept.unobserved():
                return [result.tolist() for result in run(TABLE[:4].to(device), every)]
        except failure:
            return "fails"

    return {(name, value): outcome(name, value) for name in IN_INDUCTOR for value in (3, -1, 4, -5)}


@pytest.mark.skipif(not shutil.which("g++") or torch.__version__ < "2.11", reason="needs g++ and torch 2.11 or later")
def test_it_stops_just_what_real_inductor_fails_on(watcher, monkeypatch):
    from torch._inductor import config

    monkeypatch.setattr(config.cpp, "vec_isa_ok", False)  # probing the processor takes a compile for each extension
    monkeypatch.setattr(config, "cpp_cache_precompile_headers", False, raising=False)
    run = torch.compile(_all_of_them, fullgraph=True)
    checked = _outcomes(run, "cpu", BadValueError)
    compiled.watch(None)
    assert checked == _outcomes(run, "cpu", (RuntimeError, IndexError))
    assert checked["embedding", 4] == checked["the kept part", 4] == "fails" != checked["index_select", -1]
    assert checked["narrow", 4] != "fails" != checked["smoothing", 4]


@on_gpu
def test_the_gpu_survives_what_is_let_through():
    Watcher("compiled", protect=True)
    outcomes = _outcomes(torch.compile(_all_of_them, fullgraph=True), "cuda", RuntimeError)
    assert torch.ones(2).cuda().sum().item() == 2
    assert outcomes["the kept part", 4] == "fails" != outcomes["narrow", 4] and outcomes["smoothing", 4] != "fails"
