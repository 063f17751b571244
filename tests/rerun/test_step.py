"""After a protected stop, the replay runs the failing step alone, on the state at the stop."""

import importlib.util

import pytest

from tests.kernel import LOAD_PROTECTED

DATA = """
import os, torch, torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
replaying = lambda: os.environ.get("CUDA_VISIBLE_DEVICES") == "-1"
torch.manual_seed(0)
features, labels = torch.randn(80, 4), torch.arange(80) % 3
labels[77] = 3
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 80
    def __getitem__(self, n):
        label = labels[n] + 1
        return features[n], label
net = nn.Sequential(nn.Dropout(), nn.Linear(4, 4)).cuda()
optimizer = torch.optim.Adam(net.parameters())
"""
NOT_FROM_THE_TOP = "assert not replaying()\n"
LOOP = """
for step, (x, y) in enumerate(DataLoader(Rows(), 4)):
    assert step == 19 or not replaying()
    y = y.cuda() - 1
    optimizer.zero_grad()
    F.cross_entropy(net(x.cuda())[:, :3], y).backward()
    optimizer.step()
"""
FUNCTION = """%%time

@torch.no_grad()
def evaluate(model, bar):
    total = 0
    for x, y in bar:
        scores = model(x.cuda())
        assert not scores.requires_grad and torch.is_autocast_enabled()
        total += F.cross_entropy(scores, y.cuda()).item()
from tqdm.auto import tqdm
assert not replaying()
for epoch in range(2):
    with torch.autocast("cuda"):
        evaluate(net, tqdm(DataLoader(Rows(), 4)))
"""
ITERATOR = """
batches = iter(DataLoader(Rows(), 4))
while True:
    x, y = next(batches)
    F.cross_entropy(net(x.cuda()), y.cuda())
"""
NO_LOADER = """
for step in range(1500):
    picks = torch.randint(70, (4,)) if step < 1400 else torch.randint(80, (4,))
    y = labels[picks].cuda()
    y = y + 1
    F.cross_entropy(net(features[picks].cuda()), y)
"""
AFTER_A_LOOP = """
for step in range(9):
    F.cross_entropy(net(features.cuda()), labels.cuda())
shifted = labels.cuda() + 1
F.cross_entropy(net(features.cuda()), shifted)
"""
TRAINER = """
import transformers
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 4)
    def forward(self, x):
        return self.head(x)
class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        y = inputs.pop("y")
        return F.cross_entropy(model(**inputs), y)
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=1, seed=1, remove_unused_columns=False, report_to=[], save_strategy="no"
)
collate = lambda rows: dict(zip("xy", torch.utils.data.default_collate(rows)))
OwnLoss(Model(), arguments, collate, Rows()).train()
"""
LIGHTNING = """
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 4)
    def training_step(self, batch, number):
        self.log("number", number)
        assert self.head.weight.is_cuda and batch[0].is_cuda and self.trainer.training
        return F.cross_entropy(self.head(batch[0]), batch[1])
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
lightning.Trainer(accelerator="gpu", devices=1, max_epochs=1, precision="16-mixed").fit(Model(), DataLoader(Rows(), 4))
"""
LIBRARY_ALONE = """
import transformers
config = transformers.BertConfig(vocab_size=50, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
arguments = transformers.TrainingArguments("out", per_device_eval_batch_size=2, fp16=True, report_to=[])
rows = [{"input_ids": [1, 99 if n == 11 else 2], "label": 0} for n in range(12)]
transformers.Trainer(transformers.BertForSequenceClassification(config), arguments).evaluate(rows)
"""
FASTAI = """
from fastai.basics import CrossEntropyLossFlat, DataLoaders, Learner
loaders = DataLoaders.from_dsets(Rows(), Rows(), bs=4, device="cuda", num_workers=0)
Learner(loaders, nn.Linear(4, 4).cuda(), loss_func=CrossEntropyLossFlat()).fit(1)
"""
IN_THE_DATASET = "label = labels[n] + 1"


@pytest.fixture
def protected(living_kernel):
    living_kernel.ok("%reset -f", LOAD_PROTECTED, "%reload_ext cudadoc", DATA)
    return living_kernel


def replayed(notebook, start):
    report = notebook.report("replay")
    assert [report["replay"][name] for name in ("state", "detail", "start")] == ["reproduced", None, start]
    assert report["finding"]["evidence"] == "protected"
    return report["finding"]["origin"]


def lines(origin, inferred=False):
    return [step["site"]["code"] for step in origin["trail"] if step["inferred"] == inferred]


@pytest.mark.parametrize(
    ("cell", "line"),
    [
        pytest.param(FUNCTION, IN_THE_DATASET, id="loop in a function", marks=pytest.mark.colab),
        pytest.param(NOT_FROM_THE_TOP + ITERATOR, IN_THE_DATASET, id="next"),
        pytest.param(NOT_FROM_THE_TOP + AFTER_A_LOOP, "shifted = labels.cuda() + 1", id="after a loop"),
        pytest.param(NOT_FROM_THE_TOP + TRAINER, IN_THE_DATASET, id="Trainer"),
        pytest.param(NOT_FROM_THE_TOP + LIGHTNING, IN_THE_DATASET, id="Lightning", marks=pytest.mark.thorough),
    ],
)
def test_only_the_failing_step_runs(protected, cell, line):
    assert protected.run(cell).reports

    assert line in lines(replayed(protected, "step"))


@pytest.mark.thorough
def test_a_librarys_step_with_none_of_the_users_code_in_it(protected):
    assert "got id 99" in protected.run(NOT_FROM_THE_TOP + LIBRARY_ALONE).error

    assert replayed(protected, "step")["samples"] == [11]


@pytest.mark.colab
def test_the_user_may_go_on_working_and_the_live_kernel_is_never_changed(protected):
    protected.run(NOT_FROM_THE_TOP + LOOP)
    protected.ok("labels[77] = 0\nnet[1].weight.data += 1\ndel x, y")
    state = "[net[1].weight.tolist(), labels.tolist(), torch.get_rng_state().tolist(), step, 'x' in globals()]"
    before = protected.value(state)

    origin = replayed(protected, "step")

    assert (origin["came_with"], lines(origin)) == ([77], [IN_THE_DATASET, "y = y.cuda() - 1"])
    assert protected.value(state) == before


def test_a_batch_that_cannot_be_drawn_again_is_taken_as_the_step_held_it(protected):
    protected.run(NOT_FROM_THE_TOP + NO_LOADER)

    assert lines(replayed(protected, "step")) == ["y = labels[picks].cuda()", "y = y + 1"]


def test_nan_from_an_earlier_step_of_a_short_cell_is_traced_from_the_top(protected):
    cell = """
for step in range(20):
    F.binary_cross_entropy(net(features.cuda()).sigmoid(), torch.ones(80, 4).cuda())
    if step == 10:
        net[1].weight.data.mul_(0).div_(0)
"""
    protected.run(cell)

    assert replayed(protected, "cell")["first_non_finite"]["site"]["code"] == "net[1].weight.data.mul_(0).div_(0)"


def test_a_long_cell_is_not_traced_from_the_top_once_its_step_has_failed_again(protected):
    protected.ok("from cudadoc.rerun import replay\nlimit, replay._SHORT_CELL_SECONDS = replay._SHORT_CELL_SECONDS, 0")
    protected.run("ids = labels.cuda()\nfor step in range(2):\n    ids += 1\ntorch.ones(5).cuda()[ids]")
    try:
        assert "ids += 1" not in lines(replayed(protected, "step"))
    finally:
        protected.ok("replay._SHORT_CELL_SECONDS = limit")


def test_a_step_that_does_not_fail_again_is_followed_by_the_whole_cell(protected):
    cell = """
numbers = (n for n in range(20))
while True:
    torch.ones(9).cuda()[torch.tensor([next(numbers)]).cuda()]
"""
    protected.run(cell)

    replayed(protected, "cell")


def test_a_short_cell_that_draws_from_a_generator_is_traced_into_it(protected):
    made = "yield torch.tensor([n]).cuda()"
    protected.ok(f"def shards():\n    for n in range(9):\n        {made}\nstream = shards()")
    protected.run("for ids in stream:\n    torch.ones(7).cuda()[ids]")

    assert made in lines(replayed(protected, "cell"))


@pytest.mark.skipif(not importlib.util.find_spec("fastai"), reason="needs fastai")
@pytest.mark.thorough
def test_a_fastai_step(protected):
    """It is last, since importing fastai patches torch."""
    assert protected.run(NOT_FROM_THE_TOP + FASTAI).reports

    assert replayed(protected, "step")["samples"] == [77]
