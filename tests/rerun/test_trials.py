"""A fix is tried on the user's own data and model, and passes only if it does what it promises and no more."""

import re
import sys
import textwrap
from pathlib import Path

import pytest

from tests import gpu
from tests.kernel import LOAD, LOAD_PROTECTED

GIVEN = f"""
import runpy, sys, types
sys.modules["given"] = given = types.ModuleType("given")
vars(given).update(runpy.run_path({str(Path(__file__).with_name("given_fixes.py"))!r}))
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset, random_split
given.start()
"""
DATA = """
x, y = torch.randn(120, 4), torch.arange(120) % 3 + 1
x_train, y_train, x_val, y_val, y_test = x[:80], y[:80].clone(), x[80:], y[80:].clone(), y[:20].numpy().copy()
"""
LOADERS = """
train_loader = DataLoader(TensorDataset(x_train, y_train), 8, shuffle=True)
val_loader = DataLoader(TensorDataset(x_val, y_val), 8)
"""
MODEL = """
model = nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 3)).cuda()
optimizer = torch.optim.Adam(model.parameters())
"""
LOOP = """
for epoch in range(2):
    for inputs, labels in train_loader:
        loss = F.cross_entropy(model(inputs.cuda()), labels.cuda())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""
SHIFT = "y_train, y_val, y_test = y_train - 1, y_val - 1, y_test - 1"
DOWN = {1: 0, 2: 1, 3: 2}
RIGHT = f"given.fix({SHIFT!r}, ('val_loader =',), ('for epoch',), mapping={DOWN})"


@pytest.fixture
def kernel(living_kernel):
    living_kernel.ok("%reset -f", LOAD_PROTECTED, "%config CudaDoc.replay_seconds = 600", GIVEN)
    return living_kernel


def fix(*cells, **promise):
    return f"given.fix(*{cells!r}, **{promise!r})"


def check(notebook, cases):
    """Tries each fix as a reading of its own, and compares its trial with "state: a pattern for the detail"."""
    readings = ", ".join(f"[{each}]" for each, _ in cases)
    trials = [f"{each['state']}: {each['detail']}" for each in notebook.value(f"given.tried([{readings}])")]
    wrong = [(wanted, found) for (_, wanted), found in zip(cases, trials, strict=True) if not re.match(wanted, found)]
    assert not wrong, "\n".join(f"wanted {wanted}\n found {found}" for wanted, found in wrong)


def fail(notebook, *cells):
    notebook.ok(*cells[:-1])
    assert notebook.run(cells[-1]).reports


def test_labels_must_be_renumbered_alike_and_a_model_may_grow_only_at_its_end(kernel):
    fail(kernel, DATA, LOADERS, MODEL, LOOP)
    loaders, loop, head = ("val_loader =",), ("for epoch",), ("nn.ReLU", "(3, 3)", "(3, 4)")
    hidden = ("nn.ReLU", "(4, 3)", "(4, 4)", "(3, 3)", "(4, 4)")
    shift = {"mapping": DOWN, "columns": ["y_test"]}
    at_call = {"mapping": DOWN, "at_call": True}
    caught = f"try:{textwrap.indent(LOOP, '    ')}except RuntimeError:\n    pass"
    before = kernel.value(
        "[y_train.tolist(), y_test.tolist(), model[2].weight.tolist(), torch.get_rng_state().tolist()]"
    )

    check(
        kernel,
        [
            (
                RIGHT,
                "passed: Tried on CPU: the failing .* all 120 samples of `train_loader` and `val_loader` are valid",
            ),
            (fix(SHIFT, loaders, loop, **shift), "passed: .*`val_loader` and `y_test` are valid and numbered alike"),
            (fix("y_train = y_train - 1", loaders, loop, **shift), "failed: `val_loader` still holds 3."),
            (fix("y_train -= 1; y_val -= 1", loop, **shift), "failed: `y_test` still holds 3."),
            (
                fix("y_train -= 1; y_val %= 3", loop, mapping=DOWN),
                "failed: Sample 0 of `val_loader` holds 0 in place of 2",
            ),
            (fix("y_train.clamp_(max=2); y_val.clamp_(max=2)", loop, mapping=DOWN), "failed: .* holds 1 in place of 0"),
            (
                fix(SHIFT, "x_val = x_val.flip(0)", loaders, loop, **shift),
                "failed: .*`val_loader` is no longer the same",
            ),
            (fix((*loop, "labels.cuda()", "labels.cuda() - 1"), **at_call), "passed: .* are unchanged"),
            (fix((*loop, "range(2):", "range(2):\n    y_train -= 1"), **shift), "failed: .* bad value at In .*line 5"),
            (fix(SHIFT, loaders, (*loop, "loss.backward", "(loss / 0).backward"), **shift), "failed: The loss is inf"),
            (fix(SHIFT + " + z", loaders, loop, **shift), "failed: It raised an error.*NameError"),
            (fix(caught), "failed: .* gets a bad value"),
            (fix(head, loop, new_size=4), "passed"),
            (
                fix(head, loop, new_size=5),
                r"failed: It changes the shape of `model.2.weight` from \[3, 3\] to \[4, 3\]",
            ),
            (fix(hidden, loop, new_size=4), r"failed: It changes the shape of `model.2.weight` .* to \[4, 4\]"),
            (fix("model[2] = nn.Linear(3, 4).cuda()", loop, new_size=4), "failed: `optimizer` does not hold"),
            (fix(loop, file="train.py"), "not_run: It changes train.py"),
        ],
    )

    after = "[y_train.tolist(), y_test.tolist(), model[2].weight.tolist(), torch.get_rng_state().tolist()]"
    assert kernel.value(after) == before


def test_only_bad_samples_may_go_and_none_may_change_the_split_of_a_trained_model(kernel):
    data = "x, y = torch.randn(120, 4), torch.arange(120) % 3\ny[[17, 50, 51, 90, 110]] = 9"
    split = """
train_set, val_set = random_split(TensorDataset(x, y), [0.5, 0.5], torch.Generator().manual_seed(0))
train_loader, val_loader = DataLoader(train_set, 4), DataLoader(val_set, 4)
"""
    fail(kernel, data, split, MODEL, LOOP)
    loop, seeded, unseeded = ("for epoch",), ("val_set =",), ("val_set =", ", torch.Generator().manual_seed(0)", "")
    drop, early = {"drops_bad_samples": True, "learnt": True}, "x, y = x[y < 3], y[y < 3]"
    keep = "{0}_loader = DataLoader(Subset({0}_set, [n for n, (_, label) in enumerate({0}_set) if label < {1}]), 4)\n"

    check(
        kernel,
        [
            (fix(keep.format("train", 3), keep.format("val", 3), loop, **drop), "passed: .* only the bad samples have"),
            (fix(keep.format("train", 3), loop, **drop), "failed: `val_loader` still holds 9."),
            (
                fix(keep.format("train", 3), keep.format("val", 2), loop, **drop),
                "failed: `val_loader` has .* should remain",
            ),
            (fix(early, seeded, loop, **drop), "failed: .*`(train|val)_loader`"),
            (fix(early, unseeded, loop, **drop), "failed: .*`(train|val)_loader`"),
            (fix(early, seeded, ("nn.ReLU",), loop, drops_bad_samples=True), "passed"),
            (fix((*loop, "labels.cuda()", "labels.cuda(), ignore_index=9"), skipped=[9]), "passed"),
        ],
    )


def test_a_table_keeps_its_rows_and_no_optimizer_its_old_state(kernel):
    table = "table = nn.Embedding(10, 4).cuda()\noptimizer = torch.optim.Adam(table.parameters())"
    steps = "for n in range(11):\n    table(torch.tensor([n]).cuda()).sum().backward()\n    optimizer.step()"
    fail(kernel, table, steps)
    grow, anew = "table.weight.data = F.pad(table.weight.data, (0, 0, 0, 1))", table.split("\n")[1]
    promise = {"new_size": 11, "keeps_rows": True, "learnt": True}

    check(
        kernel,
        [
            (fix(grow, anew, steps, **promise), "passed"),
            (fix(grow, steps, **promise), "failed: `optimizer` keeps its state"),
            (fix(table.replace("10", "11"), steps, **promise), "failed: `table.weight` loses its pretrained rows."),
        ],
    )


@pytest.mark.thorough
def test_a_late_failure_is_tried_without_training_up_to_it(kernel):
    data = """
import os, time
kernel = os.getpid()
x, y = torch.randn(2000, 4), torch.arange(2000) % 3
y[-1] = 9
data = TensorDataset(x, y)
loaders = [DataLoader(Subset(data, range(1000)), 4), DataLoader(Subset(data, range(1000, 2000)), 4)]
"""
    cell = """
for loader in loaders:
    for inputs, labels in loader:
        time.sleep(0 if os.getpid() == kernel else 1)
        F.cross_entropy(model(inputs.cuda()), labels.cuda())
"""
    fail(kernel, data, MODEL, cell)
    skip = ("time.sleep", "labels.cuda()", "labels.cuda(), ignore_index=9")
    kernel.ok("%config CudaDoc.replay_seconds = 200")

    check(
        kernel,
        [
            (fix(skip, skipped=[9]), r"passed: .* failing step .*`loaders\[1\]` and `loaders\[0\]`"),
            (fix(cell), "failed: .* gets a bad value"),
        ],
    )


@pytest.mark.thorough
def test_candidates_are_tried_until_one_passes_and_none_meets_anothers_files(kernel):
    fail(kernel, DATA, LOADERS, MODEL, LOOP)
    write = "open('notes.txt', 'x').close()"
    wrong, right = fix(write, ("for epoch",)), fix(write, SHIFT, ("val_loader =",), ("for epoch",), mapping=DOWN)
    program = fix("import subprocess; subprocess.run(['true'])", ("for epoch",))

    trials = kernel.value(f"given.tried([[{program}], [{wrong}, {right}, {RIGHT}]])")

    assert [trial and trial["state"] for trial in trials] == ["not_run", "failed", "passed", None]
    assert "A replay starts no other programs" in trials[0]["detail"]
    assert not list(kernel.folder.iterdir())


def test_a_fix_does_not_pass_if_a_call_went_unchecked(kernel, take_faults):
    fail(kernel, DATA, LOADERS, MODEL, LOOP)
    breaks = "__import__('cudadoc').rerun.worker.checks.step.first_violation = None"
    right = fix(breaks, SHIFT, ("val_loader =",), ("for epoch",), mapping=DOWN)

    check(kernel, [(right, "not_run: cudadoc met a fault of its own")])

    assert "not callable" in take_faults()
    kernel.ok("__import__('cudadoc').support.faults._recent.clear()")


def test_a_short_trial_starts_unasked_after_a_scan_and_with_no_replay(kernel):
    more_time = """
from unittest import mock
patches = [
    mock.patch("cudadoc.notebook.failure._UNASKED_SECONDS", 300),  # for a busy machine
    mock.patch("cudadoc.rerun.trials._UNASKED_SCAN_SECONDS", 300),
]
[each.start() for each in patches]
%config CudaDoc.auto_replay = True
%config CudaDoc.auto_replay_seconds = 300
"""
    data = """
lines = list("012" * 7 + "9" + "012" * 990 + "90120120")
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 3000
    def __getitem__(self, n):
        return torch.ones(4), int(lines[n])
train_set, val_set = Subset(Rows(), range(2500)), Subset(Rows(), range(2500, 3000))
train_loader = DataLoader(train_set, 100)
val_loader = DataLoader(val_set, 100)
"""
    kernel.ok(more_time, data, MODEL)

    versions = kernel.run(LOOP).versions
    kernel.ok("[each.stop() for each in patches]\n%config CudaDoc.auto_replay_seconds = 10")

    states = [report["advice"][0]["trial"] for report in versions if report["advice"]]
    assert (states[0], states[-1]) == ("not_run", "passed"), versions[-1]["advice"]
    assert "have left `train_loader` and `val_loader`" in versions[-1]["advice"][0]["trial_detail"]
    assert (versions[-1]["replay"]["state"], versions[-1]["scan"]["state"]) == ("not_run", "done")


def is_trying(notebook):
    return any("Trying the fix" in str(state.get("value")) for state in notebook.widgets.values())


ENDLESS = fix("import time; time.sleep(600)", ("for epoch",))


def test_an_interrupt_or_the_time_limit_ends_a_trial(kernel):
    fail(kernel, DATA, LOADERS, MODEL, LOOP)
    request = kernel.send(f"given.tried([[{ENDLESS}]])")
    kernel.until(lambda _: is_trying(kernel))
    kernel.manager.interrupt_kernel()

    assert kernel.wait(request).error.startswith("KeyboardInterrupt")
    assert kernel.value("given.results()") == [{"state": "not_run", "detail": "The trial was stopped."}]

    kernel.ok("%config CudaDoc.replay_seconds = 0.5")
    check(kernel, [(ENDLESS, "not_run: The (trial ran out of time|snapshot is still being written)")])


def test_under_a_jupyter_server_a_trial_leaves_the_kernel_free_and_stop_ends_it(needs_gpu, start_notebook):
    notebook = start_notebook(JPY_SESSION_NAME="a.ipynb")
    fail(notebook, LOAD_PROTECTED, GIVEN, DATA, LOADERS, MODEL, LOOP)

    assert notebook.value(f"given.tried([[{RIGHT}], [{ENDLESS}]])") == [None, None]
    notebook.ok("y_val += 5")  # too late to reach the trial
    while not notebook.value("given.results()")[0]:
        notebook.ok("import time; time.sleep(0.2)")
    notebook.click("Stop")
    notebook.until(lambda _: not is_trying(notebook))

    passed, stopped = notebook.value("given.results()")
    assert (passed["state"], stopped) == ("passed", {"state": "not_run", "detail": "The trial was stopped."})


@pytest.mark.thorough
def test_with_a_lost_gpu_it_starts_from_the_state_before_the_cell(notebook):
    fail(notebook, LOAD, GIVEN, DATA, LOADERS, MODEL, LOOP + "loss.item()")
    one_split = fix("y_train -= 1", ("for epoch",), mapping=DOWN)

    check(notebook, [(RIGHT, "passed: .* all 120 samples"), (one_split, "failed: `val_loader` still holds 3.")])


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="it disguises Linux")
def test_without_a_fork_each_candidate_gets_a_worker(needs_gpu, start_notebook):
    site = Path(__file__).parents[1] / "portability" / "site"
    notebook = start_notebook(PRETENDED_PLATFORM="darwin", PYTHONPATH=f"{site}:{gpu.environment().get('PYTHONPATH')}")
    fail(notebook, LOAD_PROTECTED, GIVEN, DATA, LOADERS, MODEL, LOOP)

    check(notebook, [(fix("y_train -= 1", ("for epoch",), mapping=DOWN), "failed: `val_loader`"), (RIGHT, "passed")])


ROWS = """
from datasets import Dataset
import transformers
rows = Dataset.from_dict({"x": torch.randn(60, 4).tolist(), "label": [n % 3 + 1 for n in range(60)], "id": range(60)})
class Net(nn.Linear):
    def forward(self, x, labels):
        return {"loss": F.cross_entropy(super().forward(x), labels)}
"""
TRAINER = """
arguments = transformers.TrainingArguments("out", report_to=[], num_train_epochs=1000, dataloader_num_workers=1)
parts = rows.train_test_split(0.25)
trainer = transformers.Trainer(Net(4, 3), arguments, train_dataset=parts["train"], eval_dataset=parts["test"])
"""


@pytest.mark.thorough
def test_a_trainers_datasets_are_splits(kernel):
    fail(kernel, ROWS, TRAINER, "trainer.train()")
    lower = ".map(lambda row: {'label': row['label'] - 1})"
    both, one = ("Trainer(", "(0.25)", f"(0.25){lower}"), ("Trainer(", '["train"]', f'["train"]{lower}')

    check(
        kernel,
        [
            (fix(both, ("trainer.train()",), mapping=DOWN), "passed: .* step now runs, and all 60 samples of `trainer"),
            (fix(one, ("trainer.train()",), mapping=DOWN), "failed: `trainer.eval_dataset` still holds 3."),
        ],
    )


@pytest.mark.thorough
def test_random_transforms_and_samplers_neither_fail_a_right_fix_nor_hide_a_wrong_one(kernel):
    data = """
import numpy as np
class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.rng, self.labels = np.random.default_rng(), [9 if n in (7, 45) else n % 3 for n in range(60)]
    def __len__(self):
        return 60
    def __getitem__(self, n):
        return torch.randn(4) + n, self.labels[n], self.rng.random()
data, order = Noisy(), list(range(60))[::-1]
"""
    loaders = """
train_loader = DataLoader(data, 4, sampler=SubsetRandomSampler(order[:40]))
val_loader = DataLoader(data, 4, sampler=SubsetRandomSampler(order[40:]))
"""
    fail(kernel, data, loaders, MODEL, LOOP.replace("inputs, labels", "inputs, labels, _"))
    good = "good = lambda indices: [n for n in indices if data.labels[n] < 3]"
    in_each = ("val_loader =", "(order[:40])", "(good(order[:40]))", "(order[40:])", "(good(order[40:]))")
    drop = {"drops_bad_samples": True, "learnt": True}

    check(
        kernel,
        [
            (fix(good, in_each, ("for epoch",), **drop), "passed"),
            (fix(good, "order = good(order)", ("val_loader =",), ("for epoch",), **drop), "failed: .* should remain"),
        ],
    )


@pytest.mark.thorough
def test_a_filter_may_not_take_a_class_with_it(kernel):
    data = """
masks = torch.arange(2).repeat(20, 4)
masks[3, :2] = torch.tensor([2, 9])
loader = DataLoader(TensorDataset(torch.randn(20, 3, 8), masks), 4)
"""
    loop = "for scores, mask in loader:\n    F.cross_entropy(scores.cuda(), mask.cuda())"
    fail(kernel, data, loop)
    without = "loader = DataLoader(Subset(loader.dataset, [n for n in range(20) if n != 3]), 4)"

    check(kernel, [(fix(without, loop, drops_bad_samples=True), "failed: No sample of class 2 is left.")])
