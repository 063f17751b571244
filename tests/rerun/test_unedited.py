"""CUDA code runs unedited in the replay. Each cell first runs on the GPU, so its asserts are true of real CUDA too."""

import pytest

from tests.kernel import LOAD

# A stop that the cell catches leaves no failing step, so the replay runs all of the cell.
CAUGHT = "\nwith __import__('contextlib').suppress(IndexError, RuntimeError): "
BAD = f"{CAUGHT}torch.ones(3).cuda()[torch.tensor([3]).cuda()]"
DEVICES = """
import copy, io, threading
x = torch.zeros(2)
moved = [x.cuda(), x.to(0), x.to("cuda:0", torch.half), x.to(device=kept.device), x.to(kept), x.type_as(kept)]
moved += [x.type(torch.cuda.FloatTensor), x.type(kept.type()), Long([1]), torch.as_tensor(x, device="cuda")]
moved += [kept.new_ones(2), torch.ones_like(kept), copy.deepcopy(kept), x.pin_memory().cuda(non_blocking=True)]
with torch.device("cuda"):
    moved.append(nn.Linear(2, 2).weight.data)
moved.append(torch.rand(2, device="cuda", generator=torch.Generator("cuda").manual_seed(1)))
moved.append(torch.rand(2, device="cuda", generator=generator))
thread = threading.Thread(target=lambda: moved.append(torch.ones(1, device=torch.cuda.current_device())))
thread.start(), thread.join()
with torch.cuda.stream(torch.cuda.Stream()):
    moved.append(torch.eye(2).cuda())
torch.cuda.synchronize(), torch.cuda.empty_cache(), torch.cuda.memory_allocated(), torch.cuda.get_device_name()
assert len(moved) == 19 and all(each.is_cuda and each.device == kept.device for each in moved)
for each in moved:
    each += 1
assert not x.any() and not x.is_cuda and not x.view_as(kept).is_cuda and not kept.cpu().is_cuda
assert isinstance(Long([1]), torch.cuda.LongTensor) and isinstance(generator, torch.Generator)
assert len(list(torch.utils.data.DataLoader(range(2), pin_memory=True))) == 2
try:
    x[torch.tensor([5])]
except IndexError:
    pass
with torch.autocast("cuda"):
    product = kept[None] @ kept[:, None]
    assert product.dtype == torch.half and product.softmax(0).dtype == (x[None] @ x[:, None]).dtype == torch.float
for reentrant in (False, True):
    leaf = kept.clone().requires_grad_()
    dropped = torch.utils.checkpoint.checkpoint(nn.Dropout(), leaf.repeat(9), use_reentrant=reentrant)
    dropped.sum().backward()
    assert leaf.grad.is_cuda and leaf.grad.sum() == dropped.sum()
assert nn.DataParallel(nn.Linear(2, 2).cuda())(kept[None]).is_cuda
assert compiled(kept).is_cuda and "_orig_mod.weight" in compiled.state_dict()
"""
DEVICES_SETUP = """
import torch, torch.utils.checkpoint
from torch import nn
kept, Long, generator = torch.ones(2).cuda(), torch.cuda.LongTensor, torch.Generator("cuda")
compiled = torch.compile(nn.Linear(2, 2).cuda(), backend="eager")
"""
LAYERS_SETUP = """
import torch
from torch import nn
from torch.nn.utils import rnn
lazy, recurrent = nn.LazyLinear(3).cuda(), nn.LSTM(2, 2).cuda()
torch.save(torch.ones(1), "saved.pt")
"""
LAYERS = """
x = torch.ones(3, 2, 2).cuda()
assert lazy(x).is_cuda and lazy.weight.is_cuda and nn.LazyBatchNorm1d().cuda()(x).is_cuda
for layer in (recurrent, nn.GRU(2, 2).cuda()):
    layer.flatten_parameters()
    packed = rnn.pack_padded_sequence(x, [2, 3], enforce_sorted=False)
    padded, lengths = rnn.pad_packed_sequence(layer(packed)[0])
    assert padded.is_cuda and packed.data.is_cuda and not lengths.is_cuda and not packed.batch_sizes.is_cuda
assert torch.autograd.grad(lazy(x).sum(), lazy.weight)[0].is_cuda
assert torch.func.vmap(torch.func.grad(lambda row: row.sum() * row.is_cuda))(x).all()
with torch.autograd.graph.save_on_cpu(pin_memory=True):
    lazy(x).sum().backward()
assert torch.load("saved.pt", map_location=lambda storage, _: storage.cuda()).is_cuda
assert not hasattr(torch.jit, "script") or torch.jit.trace(lazy, x)(x).is_cuda
assert torch.cuda.get_device_properties(0).max_threads_per_multi_processor >= 0
"""
# The simulated GPU lacks these kernels too, so only the replay makes the calls.
GPU_KERNELS = """
import os
if os.environ.get("CUDA_VISIBLE_DEVICES") == "-1":
    counts = torch.histc(torch.tensor([0, 1, 1]).cuda(), 2)
    assert (counts.tolist(), counts.dtype, counts.is_cuda) == ([1, 2], torch.int64, True)
    half = torch.ones(1, 1, 2, 2, 2).cuda().half()
    pooled = nn.functional.avg_pool3d(half, 2)
    assert (pooled.item(), pooled.dtype, pooled.is_cuda) == (1, torch.half, True)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        assert nn.functional.scaled_dot_product_attention(half[0], half[0], half[0]).equal(half[0])
"""
ACCELERATE = """
import accelerate
accelerator, net = accelerate.Accelerator(mixed_precision="fp16"), torch.nn.Linear(2, 3)
net, optimizer = accelerator.prepare(net, torch.optim.Adam(net.parameters()))
"""
NOTEBOOK = """%%time
%matplotlib --list
%env MARK=1
del unwanted
!ls
%time doubled = Pair(1, 2).total() * 2
import os
display(doubled)
assert (doubled, os.environ["MARK"], Colour(1).name, next(numbers), source.readline()) == (6, "1", "RED", 1, "b\\n")
with lock:
    assert xml.dom.minidom.parseString and counter() == 2 and table["a"].sum() == cached()
"""
NOTEBOOK_SETUP = """
import dataclasses, enum, functools, threading, xml.dom.minidom, pandas
@dataclasses.dataclass
class Pair:
    a: int
    b: int
    def total(self):
        return self.a + self.b
Colour = enum.Enum("Colour", "RED")
@functools.lru_cache
def cached():
    return 3
def make_counter(count=0):
    def counter():
        nonlocal count
        count += 1
        return count
    return counter
open("lines.txt", "w").write("a\\nb\\n")
numbers, lock, source, counter = iter(range(5)), threading.Lock(), open("lines.txt"), make_counter()
table = pandas.DataFrame({"a": [1, 2]})
unwanted = [next(numbers), source.readline(), counter(), (n for n in "a")]
"""
LIGHTNING = """
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(2, 3)
    def training_step(self, batch):
        return F.cross_entropy(self.head(batch[0]), batch[1])
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
labels = torch.arange(16) % 3
labels[11] = 3
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(16, 2), labels), 2, shuffle=True)
trainer, model = lightning.Trainer(accelerator="gpu", devices=1, max_epochs=1, precision="16-mixed"), Model()
"""


def reproduced(notebook, cell):
    result = notebook.run(cell)
    assert result.reports, result.tracebacks
    report = notebook.report("replay")
    assert [report["replay"][name] for name in ("state", "detail", "start")] == ["reproduced", None, "cell"]
    return report


@pytest.mark.colab
@pytest.mark.thorough_on_colab
def test_every_way_to_reach_the_gpu_and_every_kind_of_layer(notebook):
    notebook.ok(LOAD, DEVICES_SETUP, LAYERS_SETUP)

    assert reproduced(notebook, DEVICES + LAYERS + GPU_KERNELS + BAD)["replay"]["cells"] == []


def test_a_bad_value_under_vmap_from_numpys_first_draw(notebook):
    notebook.ok(LOAD, "import numpy, torch\nrows = torch.ones(2, 3).cuda()")
    picks = "picks = torch.tensor([[0], [numpy.random.randint(3, 10**9)]]).cuda()\n"

    reproduced(notebook, picks + "torch.vmap(lambda row, pick: row.gather(0, pick))(rows, picks).cpu()")


def test_a_model_that_accelerate_prepared_for_mixed_precision(guarded):
    guarded.ok(ACCELERATE)
    cell = "accelerator.backward(net(torch.ones(2).cuda()).sum())\noptimizer.step()"

    assert reproduced(guarded, cell + BAD)["replay"]["cells"] == []


def test_imports_and_settings_of_earlier_cells_are_repeated_when_needed(guarded):
    (guarded.folder / "core.py").write_text("LIMIT = 1\nclass Learner:\n    pass\n")
    (guarded.folder / "extras.py").write_text("import core\ncore.Learner.fit = lambda self: core.LIMIT\nother = 1\n")
    guarded.ok("import core\nfrom extras import other", "core.LIMIT = 2\nlearner = core.Learner()")

    assert reproduced(guarded, "assert learner.fit() == 2" + BAD)["replay"]["cells"] == []


def test_a_database_is_rebuilt_and_an_optimizer_with_the_model_that_holds_one(guarded):
    guarded.ok(
        "import sqlite3\nnet = nn.Linear(1, 1).cuda()\nnet.db = sqlite3.connect(':memory:')",
        "optimizer = torch.optim.SGD(net.parameters(), 1.0)",
        "other = 1",
        "net.db.execute('create table t as select 3')",
    )
    cell = "assert net.db.execute('select * from t').fetchone() == (3,)\n"
    cell += "assert optimizer.param_groups[0]['params'][0] is net.weight"

    assert len(reproduced(guarded, cell + BAD)["replay"]["cells"]) == 4


@pytest.mark.colab
def test_magics_classes_closures_files_and_locks(guarded):
    guarded.ok(NOTEBOOK_SETUP)

    assert reproduced(guarded, NOTEBOOK + BAD)["replay"]["cells"] == []


def test_await_and_the_default_device(guarded):
    guarded.ok("torch.set_default_device('cuda')")
    try:
        reproduced(guarded, "import asyncio\nawait asyncio.sleep(0)\nassert torch.ones(1).is_cuda" + BAD)
    finally:
        guarded.ok("torch.set_default_device(None)")


def test_draws_on_the_gpu_leave_the_shuffle_of_later_epochs_alone(guarded):
    loaders = """
import random, numpy
plain = torch.utils.data.DataLoader(range(50), shuffle=True)
lasting = torch.utils.data.DataLoader(range(50), shuffle=True, num_workers=1, persistent_workers=True)
list(plain), list(lasting)
"""
    cell = """
for epoch in range(3):
    F.dropout(torch.randn(9, device="cuda"))
    order = [int(each) for loader in (plain, lasting) for each in list(loader)[:9]]
picks = torch.tensor([*order, random.randrange(99), numpy.random.randint(99)]).cuda() + 1
"""
    guarded.ok(loaders)

    reproduced(guarded, f"{cell}{CAUGHT}torch.ones(1).cuda()[picks]")


@pytest.mark.thorough
def test_lightning(guarded):
    guarded.ok(LIGHTNING)

    assert reproduced(guarded, f"{CAUGHT}trainer.fit(model, loader)")["finding"]["origin"]["samples"] == [11]


def test_a_graph_from_an_earlier_cell_is_rebuilt(guarded):
    guarded.ok(
        "values, slots = torch.ones(1, device='cuda', requires_grad=True), torch.tensor([1]).cuda()",
        "memory = torch.zeros(3).cuda()\nmemory[slots] = values\nloss = memory.sum()\nslots.data += 5",
    )

    assert len(reproduced(guarded, f"{CAUGHT}loss.backward()")["replay"]["cells"]) == 3


def test_a_variable_that_cannot_be_rebuilt_is_named(guarded):
    guarded.run("hidden = (n for n in [3])", silent=True)
    guarded.run(f"{CAUGHT}torch.ones(3).cuda()[torch.tensor([next(hidden)]).cuda()]")
    assert "It lacked `hidden`" in guarded.report("replay")["replay"]["detail"]


def test_large_host_data_that_the_cell_changed_is_taken_late_and_the_report_says_so(guarded):
    guarded.ok(
        "import numpy, pandas\narray, rows = numpy.ones(10**6, int), [{'n': 1} for _ in range(10**5)]",
        "frame, tensor = pandas.DataFrame({'n': numpy.ones(10**6)}), torch.ones(10**6)",
    )
    cell = "n = array[-1] + rows[-1]['n'] + int(frame.n[5]) + int(tensor[-1])\n"
    cell += "array[0] = rows[0]['n'] = tensor[0] = 2\nframe.loc[0, 'n'] = 2\n"
    cell += f"{CAUGHT}torch.ones(3).cuda()[torch.tensor([n]).cuda()]"

    (note,) = reproduced(guarded, cell)["replay"]["approximate"]

    assert [name for name in ("array", "rows", "frame", "tensor") if f"`{name}`" not in note] == [], note
