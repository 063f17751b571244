"""Interception changes nothing for the rest of PyTorch."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

from cudadoc import BadValueError
from cudadoc.capture import context
from cudadoc.capture.recorder import Recorder
from cudadoc.capture.watcher import Watcher
from cudadoc.explain import diagnose
from cudadoc.support import faults
from tests.capture.forks import counter, on_gpu
from tests.capture.watching import MODES, caught, cuda, in_each_mode, recorded, watching

pytestmark = pytest.mark.colab


def model(table, ids):
    scores = F.embedding(ids, table) + F.one_hot(ids, 4)
    return F.cross_entropy(scores, ids) + scores[ids].gather(1, ids[:, None]).sum()


def arguments(device="cuda"):
    return torch.arange(16.0, device=device).view(4, 4).requires_grad_(), torch.tensor([0, 2, 1], device=device)


def same_when_watched(observe, modes=MODES):
    plain = observe()
    for mode in modes:
        with contextlib.closing(watching(mode)) as watcher:
            assert observe() == plain, mode
            assert (watcher.problem, watcher.stops.found.stopped) == (None, None), mode
    return plain


@in_each_mode
@on_gpu
def test_a_captured_graph_is_left_alone(mode):
    watcher = watching(mode)
    (table, ids), graph = arguments(), torch.cuda.CUDAGraph()
    table, wide = table.detach(), cuda([[0, 1, -1, -1]] * 4)
    for _ in ("before the ring exists", "and after"):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            loss = model(table, ids) + F.multilabel_margin_loss(table, wide)
        ids.copy_(ids.flip(0))
        graph.replay()
        assert loss == model(table, ids) + F.multilabel_margin_loss(table, wide)
    assert watcher.problem is None
    ids.fill_(9)
    assert recorded(watcher, graph.replay) is None


@pytest.mark.simulated
@on_gpu
def test_replaying_a_graph_copies_nothing():
    Watcher("test")
    model(*(inputs := arguments()))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model(*inputs)
    copied = counter("bytes_to_host")
    graph.replay()
    assert counter("bytes_to_host") == copied


@torch.compiler.disable
def _eager(table, ids):
    return model(table, ids)


def _with_breaks(table, ids):
    first = model(table, ids)
    chosen = table[ids[ids > 0]]
    print(end="")
    return first + _eager(table, ids) + torch.repeat_interleave(ids).sum() + chosen.sum()


@on_gpu
def test_torch_compile_gets_the_same_graphs_and_breaks():
    from torch._dynamo.backends.common import aot_autograd
    from torch._dynamo.utils import counters

    def observe():
        graphs = []
        backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph.code) or graph.forward)
        torch._dynamo.reset()
        counters.clear()
        table, ids = arguments()
        loss = torch.compile(model, backend=backend, fullgraph=True)(table, ids)
        loss = loss + torch.compile(_with_breaks, backend=backend)(table, ids)
        loss.backward()
        return graphs, sum(counters["graph_break"].values()), dict(counters["frames"]), table.grad.tolist()

    warnings.simplefilter("ignore")
    graphs, breaks, _, gradient = same_when_watched(observe, ["recorder", "protection"])
    assert len(graphs) > 2 and breaks > 0
    watcher = watching("guard")  # it runs compiled code eagerly, so only the result can be the same
    assert (observe()[-1], watcher.problem, watcher.stops.found.stopped) == (gradient, None, None)


@on_gpu
def test_tracers_and_modes_see_the_same_calls():
    from torch.fx.experimental.proxy_tensor import make_fx

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **kwargs or {})

    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **kwargs or {})

    def observe():
        seen.clear()
        inputs = arguments()
        for manager in (Operators, Functions):
            with manager():
                model(*inputs).backward()
        with torch.inference_mode(), Operators():
            model(*inputs)
        traced = [make_fx(model, pre_dispatch=True)(*inputs).code]
        traced += [torch.jit.trace(model, inputs).code] if hasattr(torch.jit, "trace") else []
        return [*seen, *traced, *(make_fx(model, tracing_mode=kind)(*inputs).code for kind in ("real", "symbolic"))]

    seen = []
    warnings.simplefilter("ignore")
    assert "aten.embedding.default" in same_when_watched(observe)


@on_gpu
def test_function_transforms():
    def observe():
        table, ids = arguments()
        batch = torch.stack([ids, ids.flip(0)])
        each = torch.func.vmap(torch.func.grad(lambda table, ids: F.nll_loss(table[ids], ids)), (None, 0))(table, batch)
        each = each + torch.func.vmap(model, (None, 0))(table, batch).sum() + torch.func.grad(model)(table, ids)
        forward = torch.func.jvp(lambda table: model(table, ids), (table,), (torch.ones_like(table),))
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual((table.detach() + 1) / 20, table.detach())
            loss = torch.autograd.forward_ad.unpack_dual(F.binary_cross_entropy(dual, dual.detach() / 2))
        return each.tolist(), forward[1].item(), loss.tangent.item(), torch.func.functionalize(model)(table, ids).item()

    warnings.simplefilter("ignore")
    same_when_watched(observe)


class Tagged(torch.Tensor):
    calls = []  # noqa: RUF012

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.calls.append(function.__name__)
        return super().__torch_function__(function, types, args, kwargs)


@in_each_mode
@on_gpu
def test_subclasses_see_the_same_calls_and_are_still_checked(mode):
    def observe():
        Tagged.calls.clear()
        table, ids = arguments()
        (tagged := model(table.as_subclass(Tagged), ids.as_subclass(Tagged))).backward()
        (paired := model(TwoTensor(table, table * 2), TwoTensor(ids, ids))).backward(TwoTensor(cuda(1.0), cuda(1.0)))
        return list(Tagged.calls), type(tagged), tagged.item(), paired.a.item(), paired.b.item()

    same_when_watched(observe, [mode])
    pair = TwoTensor(cuda([0, 1]), cuda([0, 4]))
    assert caught(watching(mode), lambda: F.embedding(pair, arguments()[0])).bad_values == [4]


def test_meta_sparse_quantized_and_nested_tensors_pass_by():
    def observe():
        table, ids = arguments("cpu")
        quantized = torch.quantize_per_tensor(table.detach(), 0.5, 0, torch.qint8)
        F.embedding(ids, table, sparse=True).sum().backward()
        jagged = torch.nested.nested_tensor([ids, ids[:1]], layout=torch.jagged)
        results = [
            torch.zeros(model(*arguments("meta")).shape),
            table.detach().to_sparse().index_select(0, ids - 3).to_dense(),  # which, unlike the dense one, wraps
            table.grad.to_dense(),
            quantized.index_select(0, ids).dequantize(),
            quantized[ids].dequantize(),
            F.embedding(jagged, table).values(),
            F.embedding(torch.nested.nested_tensor([ids, ids[:1]]), table.detach()).to_padded_tensor(0),
        ]
        return [result.tolist() for result in results]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        same_when_watched(observe, ["guard"])


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_the_guard_keeps_its_finding_when_torchscript_rewraps_the_error():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scripted = torch.jit.trace(model, arguments("cpu"))
    with contextlib.closing(Watcher("test", guard=True)) as watcher, pytest.raises(RuntimeError):
        scripted(torch.zeros(4, 4), torch.tensor([0, 4, 1]))
    assert watcher.stops.found.stopped.finding.bad_values == [4]


def test_a_stopped_call_writes_nothing_and_can_be_caught_as_either_error():
    table = torch.zeros(3)
    with contextlib.closing(Watcher("test", guard=True)):
        for kind in (IndexError, RuntimeError, BadValueError):
            with pytest.raises(kind, match=r"\b3\b") as stopped:
                table[torch.tensor([0, 3])] = 1
            assert stopped.value.__context__ is None
    assert table.tolist() == [0, 0, 0]


@on_gpu
def test_watching_starts_neither_cuda_nor_a_ring():
    watcher = Watcher("test")
    model(*arguments("cpu")).backward()
    assert context.failure() is None
    watcher.all_well()
    watcher.close()
    assert not torch.cuda.is_initialized()


@on_gpu(CUDADOC_DEBUG=0)
def test_its_own_bug_changes_no_result():
    expected = model(*arguments())
    watcher, Recorder.record = Watcher("test"), lambda *_: 1 / 0
    assert model(*arguments()) == expected
    assert "ZeroDivisionError" in watcher.problem and "ZeroDivisionError" in faults.recent()[-1]


@on_gpu
def test_a_report_without_a_finding_admits_a_call_that_could_not_be_checked():
    def too_full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    watcher, Recorder.record = Watcher("test"), too_full
    model(*arguments())
    watcher.all_well()
    assert watcher.problem is None
    assert recorded(watcher, lambda: cuda([0])[cuda([1])]) is None
    notes = diagnose.lost(watcher, context.failure(), None, {}).report.notes
    assert "could not be checked (aten::index.Tensor: OutOfMemoryError: CUDA out of memory)" in notes[0]


@pytest.mark.parametrize("fails_after", [0, 20])
@on_gpu
def test_a_torch_that_cannot_be_hooked_works_as_it_did(fails_after):
    register, made = torch.library.Library.impl, []

    def refuse(library, operator, *args, **kwargs):
        if len(made) >= fails_after:
            raise TypeError("impl() got an unexpected keyword argument 'with_keyset'")
        made.append(operator.name())
        register(library, operator, *args, **kwargs)

    torch.library.Library.impl = refuse
    with contextlib.closing(Watcher("test", guard=True)) as watcher:
        (limitation,) = watcher.limitations
        assert "cannot be intercepted" in limitation and not watcher.recording
        assert watcher.verdict(RuntimeError("device-side assert triggered")) is None
        with pytest.raises(IndexError, match="index out of range in self"):
            F.embedding(torch.tensor([4]), torch.zeros(4, 1))
