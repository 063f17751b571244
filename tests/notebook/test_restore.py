"""%cudadoc restore, after a real restart."""

import re
import stat
import time

import pytest

from tests.kernel import LOAD, LOAD_PROTECTED

SETUP = """
import sqlite3, torch
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(6, 4), nn.Linear(4, 6)
        self.head.weight = self.embed.weight
    def forward(self, ids):
        return self.head(self.embed(ids)) * scale
def train(ids):
    optimizer.zero_grad()
    nn.functional.cross_entropy(net(ids), ids).backward()
    optimizer.step()
scale, history, best, title = 2.0, [0.5], 0.25, "first"
net = Net().cuda()
optimizer = torch.optim.Adam(net.parameters())
ids = torch.tensor([0, 5, 2]).cuda()
first_two, unused = ids[:2], torch.arange(3).cuda()
parts = {"head": net.head}
database = sqlite3.connect(":memory:")
train(ids)
"""
FAILING = "history.append(1)\nbest = 0.75\ntrain(ids)\ntrain(ids + 1)"


def fail_and_restart(notebook, *cells):
    notebook.ok(LOAD, *cells[:-1])
    result = notebook.run(cells[-1])
    assert result.reports
    notebook.restart()
    notebook.ok(LOAD)
    return result


@pytest.mark.colab
def test_variables_come_back_as_the_cell_found_them(notebook):
    notebook.ok(LOAD, SETUP)
    weights = notebook.value("net.embed.weight.tolist()")
    report = fail_and_restart(notebook, FAILING).reports[-1]
    notebook.ok("title = 'second'")

    told = notebook.ok("%cudadoc restore").text

    assert report["restorable"] == ["net", "optimizer"]
    assert notebook.value("net.embed.weight.tolist()") == weights
    assert notebook.value("[history, best, title, unused.tolist(), unused.is_cuda]") == [
        [0.5],
        0.25,
        "second",
        [0, 1, 2],
        True,
    ]
    ties = [
        "net.embed.weight.is_cuda and type(net) is Net",
        "net.head.weight is net.embed.weight is optimizer.param_groups[0]['params'][0]",
        "parts['head'] is net.head",
        "first_two.data_ptr() == ids.data_ptr()",
        "optimizer.state[net.head.bias]['step'].item() == 1",
    ]
    assert notebook.value(f"[{', '.join(ties)}]") == [True] * len(ties)
    assert "Not restored: database" in told
    assert "Left as you have them: title" in told
    assert re.search(r"which began \d+ (second|minute)s? ago", told)
    assert "training done inside the failing cell is lost" in told
    assert "%%cudadebug" in told
    notebook.ok("scale = 1.0\ntrain(ids)")
    assert notebook.value("net.embed.weight.tolist()") != weights
    notebook.ok("%cudadoc restore --overwrite title")
    assert notebook.value("[title, scale]") == ["first", 1.0]

    (state,) = (notebook.home / "state").iterdir()
    assert (stat.S_IMODE(state.stat().st_mode), stat.S_IMODE(state.parent.stat().st_mode)) == (0o600, 0o700)
    state.chmod(0o666)
    assert "others can write" in notebook.ok("%cudadoc restore --overwrite").text
    state.chmod(0o600)
    state.write_bytes(state.read_bytes()[:-9])
    assert "cut off or damaged" in notebook.ok("%cudadoc restore --overwrite").text
    assert notebook.value("scale") == 1.0


LORA = """
%config CudaDoc.snapshot_mb = 3
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
sizes = dict(vocab_size=3000, hidden_size=128, intermediate_size=2500)
config = LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
model = get_peft_model(LlamaForCausalLM(config), LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
model.cuda().enable_input_require_grads()
rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3000 if n == 3 else 3]} for n in range(4)]
class InOrder(Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(rows)
options = dict(per_device_train_batch_size=1, save_steps=1, report_to=[], disable_tqdm=True)
trainer = InOrder(model, TrainingArguments("out", gradient_checkpointing=True, **options), train_dataset=rows)
"""


@pytest.mark.thorough
def test_lora_under_a_limit_smaller_than_the_frozen_weights(notebook):
    notebook.ok(LOAD, LORA)
    name, adapter = notebook.value("next([k, v.tolist()] for k, v in model.named_parameters() if 'lora_A' in k)")
    notebook.run("trainer.train()")
    written = {path: path.stat().st_mtime_ns for path in notebook.folder.rglob("*")}

    report = notebook.report("replay")

    assert report["replay"]["state"] == "reproduced", report["replay"]
    assert "Zeros stood in" in report["replay"]["approximate"][0]
    assert (report["finding"]["bad_values"], report["finding"]["origin"]["samples"]) == ([3000], [3])
    assert "trainer" not in report["restorable"]
    assert {path: path.stat().st_mtime_ns for path in notebook.folder.rglob("*")} == written

    notebook.restart()
    notebook.ok(LOAD, "%cudadoc restore")

    assert notebook.value("['model' in dir(), 'trainer' in dir()]") == [False, False]
    assert notebook.value(f"model_saved_state[{name!r}].tolist()") == adapter
    assert notebook.value("all(tensor.any().item() for tensor in model_saved_state.values())")


def test_a_full_disk_costs_only_the_restore(notebook):
    limit = "import resource, signal\nsignal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
    notebook.ok(LOAD, SETUP, "large = torch.ones(10**6).cuda()")
    notebook.ok(limit + "resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, -1))")

    result = notebook.run("large.sum()\n" + FAILING)

    report = result.reports[-1]
    assert report["finding"]["bad_values"] == [6]
    assert report["restorable"] == []
    assert "could not be saved" in report["notes"][-1]
    assert list((notebook.home / "state").iterdir()) == []


TRAINING = """
import torch
lazy, net, x = torch.nn.LazyLinear(3).cuda().double(), torch.nn.Embedding(1000, 1000), torch.ones(10**6)
model = torch.nn.Linear(1000, 500).cuda()
optimizer = torch.optim.Adam(model.parameters())
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
model(torch.ones(1000).cuda()).sum().backward(); optimizer.step(); schedule.step()
unnamed = {"model": torch.nn.Linear(1000, 500).cuda(), "best": {"weight": model.weight.detach().clone()}}
"""
TRUTH = """[
    [each.sum().item() for held in [globals()['unnamed']] for each in (held['model'].weight, held['best']['weight'])],
    model.weight.sum().item(), model.weight.grad.sum().item(), optimizer.state[model.weight]['exp_avg'].sum().item(),
    schedule.optimizer is optimizer, schedule.get_last_lr(),
    net.weight.sum().item(), x.sum().item(), lazy.weight.is_cuda, str(lazy.weight.dtype),
]"""
EVALUATION = """
model.eval().weight.data.zero_(); lazy(torch.ones(2).cuda().double())
x = x.cuda() * 2; net.cuda().weight.data.zero_()
net(torch.tensor([1000]).cuda())
"""


def test_a_restart_right_after_a_stop_and_then_a_failure_that_uses_nothing(notebook):
    """It covers an optimizer that no cell has named, weights that were moved to the GPU, and a lazy layer."""
    notebook.ok(LOAD_PROTECTED, TRAINING)
    truth = notebook.value(TRUTH)

    for failing in (EVALUATION, "%config CudaDoc.protect = False\ntorch.ones(1).cuda()[torch.tensor([5]).cuda()]"):
        assert notebook.run(failing).reports
        notebook.restart()  # which kills the kernel
        told = notebook.ok(LOAD_PROTECTED, "%cudadoc restore").text

        assert notebook.value(TRUTH) == truth, told
        assert "Not restored" not in told
        assert "when the cell failed" not in told or failing != EVALUATION
    while any((notebook.home / "scratch").iterdir()):
        time.sleep(0.05)


def test_the_hint_names_what_earlier_brings_back(notebook):
    for name in ("oldest", "older", "newest"):
        notebook.ok(LOAD_PROTECTED, f"import torch\n{name} = torch.ones(2).cuda()")
        notebook.run(f"{name}[torch.tensor([2]).cuda()].item()")
        notebook.ok(f"del {name}")
    told = notebook.ok("%cudadoc restore").text
    for name in ("older", "oldest"):
        assert f"An earlier state has {name}. For those: %cudadoc restore --earlier" in told
        told = notebook.ok("%cudadoc restore --earlier").text
        assert f"Restored: {name}." in told
    assert "An earlier state" not in told
