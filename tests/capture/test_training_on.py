"""With `%load_ext cudadoc` alone, a run that fails late keeps all that it has trained, and goes on in that kernel."""

import re

import pytest

from tests.kernel import LOAD_PROTECTED

pytestmark = pytest.mark.colab

# Sample 37 has a label too many, so the tenth batch of four fails.
DATA = """
import copy, torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
ids, labels = torch.randint(1, 20, (48, 6)), torch.arange(48) % 3
labels[37] = 3
loader = DataLoader(TensorDataset(ids, labels), 4)
def weights(model): return torch.cat([p.detach().cpu().flatten() for p in model.parameters()])
def steps(optimizer): return sorted({int(state["step"]) for state in optimizer.state.values()})
"""
LOOP = """
for x, y in loader:
    optimizer.zero_grad()
    scores = model(x.cuda())
    F.cross_entropy(scores, y.cuda()).backward()
    optimizer.step()
    trained = weights(model)
"""
MODEL = "model = nn.Sequential(nn.EmbeddingBag(20, 4), nn.Linear(4, 3)).cuda(); initial = weights(model)"
OPTIMIZER = "optimizer = torch.optim.Adam(model.parameters())"
TRAINER = """
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainerCallback, TrainingArguments
class Remember(TrainerCallback):
    def on_step_end(self, *_, **__):
        global trained
        trained = weights(model)
sizes = dict(vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
model = BertForSequenceClassification(BertConfig(**sizes, num_labels=3)); initial = weights(model)
rows = [{"input_ids": row, "labels": label} for row, label in zip(ids, labels)]
arguments = TrainingArguments("out", save_strategy="no", report_to=[], disable_tqdm=True, num_train_epochs=1,
                              per_device_train_batch_size=4, train_sampling_strategy="sequential")
trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[Remember()])
"""
LIGHTNING = """
import lightning
class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.EmbeddingBag(20, 4), nn.Linear(4, 3))
    def training_step(self, batch):
        return F.cross_entropy(self.layers(batch[0]), batch[1])
    def on_train_batch_end(self, *_):
        global trained
        trained = weights(self)
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
model = Net(); initial = weights(model)
quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
trainer = lightning.Trainer(max_epochs=1, accelerator="gpu", devices=1, **quiet)
"""
KEPT = "torch.equal(weights(model), trained) and not torch.equal(trained, initial)"


@pytest.fixture
def protected(living_kernel):
    living_kernel.ok(
        "%reset -f", LOAD_PROTECTED, "%config CudaDoc.protect = True\n%config CudaDoc.snapshot = True", DATA
    )
    return living_kernel


def stopped_at_the_tenth_step(result):
    (report,) = result.reports[-1:]
    finding = report["finding"]
    assert result.error.startswith("StoppedCallError: cross_entropy got label 3") and report["context"] == "alive"
    assert (finding["evidence"], finding["runs"], finding["bad_positions"]) == ("protected", 9, [[1]])
    return report


def test_a_hand_written_loop(protected):
    protected.ok(MODEL, OPTIMIZER)
    result = protected.run(LOOP)

    stopped_at_the_tenth_step(result)
    assert "every variable is as it was at that line" in result.shown
    assert any("Replay on CPU" in state.get("description", "") for state in protected.widgets.values())
    assert protected.value(f"[{KEPT}, steps(optimizer), __import__('cudadoc').status()]") == [True, [9], "watching"]
    traceback = re.sub(r"\x1b\[[\d;]*m", "", result.tracebacks[0])
    assert "cudadoc/" not in traceback and "skipping hidden" not in traceback
    assert re.search(r"skipping \d+ frames? inside torch", traceback) and "functional.py" not in traceback

    commands = ["p ('live', target.tolist(), input.is_cuda)", "q"]
    protected.ok(f"get_ipython().kernel.raw_input = lambda *_, lines={commands}: lines.pop(0)")
    assert "('live', [0, 3, 2, 0], True)" in protected.ok("%debug").text

    assert not protected.ok("labels[37] = 2", LOOP).reports
    assert protected.value(f"[{KEPT}, steps(optimizer)]") == [True, [21]]


def test_the_transformers_trainer(protected):
    protected.ok(TRAINER)

    stopped_at_the_tenth_step(protected.run("trainer.train()"))
    assert protected.value(f"[{KEPT}, steps(trainer.optimizer)]") == [True, [9]]

    assert not protected.ok("labels[37] = 2; at_stop = trained", "trainer.train()").reports
    assert protected.value("[torch.equal(at_stop, trained), steps(trainer.optimizer)]") == [False, [21]]


def test_lightning(protected):
    protected.ok(LIGHTNING)

    stopped_at_the_tenth_step(protected.run("trainer.fit(model, loader)"))
    assert protected.value(f"[{KEPT}, steps(trainer.optimizers[0])]") == [True, [9]]

    save, resume = 'trainer.save_checkpoint("stopped.ckpt")', 'ckpt_path="stopped.ckpt"'
    assert not protected.ok("labels[37] = 2", save, f"trainer.fit(model, loader, {resume})").reports
    assert "has run the model again" in protected.report()["resume"]["detail"]
    assert protected.value(f"[{KEPT}, steps(trainer.optimizers[0])]") == [True, [12]]


def test_a_swallowed_stop_and_an_unchecked_read_get_their_reports(protected):
    protected.ok(MODEL, OPTIMIZER)
    lines = LOOP.replace("\n", "\n    ")
    result = protected.ok(f"try:{lines}\nexcept RuntimeError as error:\n    assert 'device-side assert' in str(error)")
    assert result.reports[0]["finding"]["bad_values"] == [3]

    ctc = "F.ctc_loss(torch.zeros(4, 2, 3).cuda(), torch.tensor([[3], [1]]).cuda(), [4, 4], [1, 1])"
    result = protected.ok(f"for _ in range(3): {ctc}\nreached = True")
    assert result.reports[0]["finding"]["unchecked"] and result.shown.count("Warning: ctc_loss got label 3") == 1
    assert not protected.ok("reached").reports


def test_cudadoc_holds_no_gpu_memory_after_a_stop(protected):
    forget = "import gc, sys; 1 / 0"  # IPython keeps the last traceback, as it does without cudadoc
    protected.run(forget)
    before = protected.value("(gc.collect(), torch.cuda.memory_allocated())[1]")
    protected.ok("def step(): F.cross_entropy(torch.zeros(48, 3, device='cuda'), labels.cuda())")
    assert protected.run("step()").reports
    protected.run(forget)
    assert protected.value("(gc.collect(), torch.cuda.memory_allocated())[1]") == before


@pytest.mark.parametrize("protect", [True, False])
def test_a_healthy_notebook_cannot_tell_that_calls_are_checked(protected, protect):
    protected.ok("%config CudaDoc.snapshot = False")  # which has tests of its own
    step = "F.cross_entropy(model(x), y); x.view(-1)[many]; torch.zeros(2).pin_memory();"
    protected.ok(MODEL, "x, y, many = ids[:4].cuda(), labels[:4].cuda(), torch.zeros(40_000).long().cuda()")
    protected.ok(f"%config CudaDoc.protect = {protect}", "torch.cuda.set_sync_debug_mode('warn')")
    cells = [step, "torch.cuda.set_sync_debug_mode(0)", "mode = torch.inference_mode(); mode.__enter__()", step]
    cells += [
        "mode.__exit__(None, None, None)",
        step,
        "torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.zeros(20, 4).cuda()))",
    ]
    cells += ["torch.utils.swap_tensors(y, y.clone()); model.cpu().cuda();"]

    assert [protected.ok(cell).shown for cell in cells] == [""] * len(cells)


@pytest.mark.simulated
def test_a_foreign_kernels_assert_is_still_explained(notebook):
    notebook.ok(LOAD_PROTECTED, DATA, MODEL)
    text = b"a.py:1: unknown: block: [0,0,0], thread: [0,0,0] Assertion `index out of bounds: 0 <= x0 < 20` failed.\n"
    result = notebook.run(f"__import__('ctypes').CDLL(None).simcuda_fail(710, {text})\nmodel(ids.cuda()).sum().item()")

    report = result.reports[0]
    assert "StoppedCallError" not in result.error and (report["context"], report["finding"]) == ("lost", None)
    assert "index out of bounds" in report["error"]["kernel_text"] and "model[0]" in " ".join(report["notes"])
    assert "model" in report["restorable"]
