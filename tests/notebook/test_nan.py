"""`%%cudadebug --nan`, in one kernel. Cases that are only about the stop leave the replay out."""

import textwrap

import pytest

SETUP = """import torch, torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
X, Y = torch.rand(400, 4) + 1, torch.rand(400, 1)
data = TensorDataset(X, Y)
loader = DataLoader(data, 8, shuffle=True)
model = nn.Linear(4, 1).cuda()
opt = torch.optim.SGD(model.parameters(), 0.01)
scaler = torch.GradScaler(init_scale=2.0**30)"""
MSE = "loss = F.mse_loss(model(x.cuda()), y.cuda())"
LOG = "features = x.cuda().log()\nloss = F.mse_loss(model(features), y.cuda())"
ROOT = "out = model(x.cuda())\ndistance = ((out - out[:1]) ** 2).sum(1).sqrt()\nloss = distance.mean()"
AMP = f"with torch.autocast('cuda'):\n    {MSE}"
STEP = "opt.zero_grad(); loss.backward(); opt.step()"
SCALED = "opt.zero_grad(); scaler.scale(loss).backward(); scaler.step(opt); scaler.update()"
BY_HAND = "loss.backward()\nfor p in model.parameters(): p.data -= 0.1 * p.grad; p.grad.zero_()"
FUSED = "opt = torch.optim.Adam(model.parameters(), fused=True)"
FINITE = "all(bool(p.isfinite().all()) and not (p.grad is not None and bool(p.grad.any())) for p in model.parameters())"


def loop(*parts):
    return "for n, (x, y) in enumerate(loader):\n" + textwrap.indent("\n".join(parts), "    ")


@pytest.fixture
def run(living_kernel):
    def run(setup, cell, traced=True):
        memory = f"%config CudaDoc.replay_mb = {None if traced else 1}"  # too little for a replay to be started
        living_kernel.ok(f"%load_ext cudadoc\n{memory}", f"{SETUP}\n{setup}")
        result = living_kernel.run(f"%%cudadebug --nan\n{cell}")
        if result.error:
            assert result.error.startswith("NonFiniteError"), result.tracebacks
            assert living_kernel.value(FINITE)
            assert "device-side" not in result.shown and "resume" not in result.shown
        return result

    return run


@pytest.mark.colab
def test_names_the_operator_the_sample_and_spoiled_statistics(run, living_kernel):
    layers = "model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.1), nn.Linear(4, 1)).cuda()"
    result = run(f"X[333, 2] = 0\n{layers}\n{FUSED}", loop(LOG, STEP))
    assert result.versions[0]["finding"]["call"] == "backward"
    report = living_kernel.report()
    finding, origin = report["finding"], report["finding"]["origin"]
    assert (finding["call"], finding["site"]["line"], finding["bad_values"]) == ("log", 3, ["-inf"])
    assert (origin["came_with"], origin["dataset"], report["replay"]["start"]) == ([333], "data", "step")
    assert "The running statistics of `model.0` hold NaN" in result.shown
    assert report["resume"]["state"] == "refused"


def test_names_the_forward_line_and_blames_no_sample_for_its_place_in_the_batch(run):
    finding = run("", loop(ROOT, BY_HAND)).reports[-1]["finding"]
    assert (finding["call"], finding["site"]["line"], finding["backward"]) == ("sqrt", 4, "SqrtBackward0")
    assert not finding["origin"]["came_with"]


def test_a_nan_in_the_data_names_the_sample_and_no_operator(run):
    report = run("X[333, 2] = torch.nan", loop(AMP, SCALED)).reports[-1]
    origin = report["finding"]["origin"]
    assert (origin["samples"], origin["first_non_finite"], report["advice"][0]["cause"]) == (
        [333],
        None,
        "nan_in_inputs",
    )


def test_names_no_operator_if_the_replay_does_not_meet_the_value(run):
    result = run("", loop("noise = (torch.rand(8, device='cuda') - 0.01).log()", f"{MSE} + noise.mean()", STEP))
    report = result.reports[-1]
    assert (report["finding"]["call"], report["advice"], report["suggestions"]) == ("backward", [], [])
    assert "no operator is named" in result.shown


@pytest.mark.thorough
def test_an_accumulated_gradient_is_traced_to_its_own_batch(run):
    loss = "loss = F.linear(x.cuda(), model.weight).abs().sqrt().mean()\nloss.backward()"
    step = "if n % 10 == 9:\n    nn.utils.clip_grad_norm_(model.parameters(), 1)\n    opt.step()\n    opt.zero_grad()"
    finding = run("X[333] = 0", loop(loss, step)).reports[-1]["finding"]
    assert (finding["call"], finding["origin"]["came_with"]) == ("sqrt", [333])


@pytest.mark.thorough
@pytest.mark.parametrize(("value", "field"), [("0", "came_with"), ("torch.nan", "samples")])
def test_a_batch_that_the_program_cuts_itself(run, value, field):
    cell = "for rows in torch.randperm(400).split(8):\n" + textwrap.indent(
        f"x, y = X[rows], Y[rows]\n{LOG}\n{STEP}", "    "
    )
    origin = run(f"X[333, 2] = {value}", cell).reports[-1]["finding"]["origin"]
    assert (origin[field], origin["dataset"]) == ([333], "X")


@pytest.mark.thorough
def test_weights_that_the_cell_spoiled_are_not_said_to_be_older(living_kernel):
    living_kernel.ok("%load_ext cudadoc", SETUP, "opt = torch.optim.Adam(model.parameters(), eps=0); X[:, 1] = 0")
    result = living_kernel.run(f"%%cudadebug --nan\n{loop(MSE, STEP)}")
    origin = result.reports[-1]["finding"]["origin"]
    assert origin["non_finite_parameters"] and origin["variable"] is None


LIGHTNING = """import lightning as L
class Net(L.LightningModule):
    def __init__(self): super().__init__(); self.layer = nn.Linear(4, 1)
    def training_step(self, batch, number): return F.mse_loss(self.layer(batch[0].log()), batch[1])
    def configure_optimizers(self): return torch.optim.Adam(self.parameters())
model, trainer = Net(), L.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)"""
TRAINER = """from transformers import Trainer, TrainingArguments
class Net(nn.Linear):
    def forward(self, x, labels): return {'loss': F.mse_loss(super().forward(x.log()), labels)}
model, rows = Net(4, 1), [{'x': x, 'labels': y} for x, y in zip(X, Y)]
trainer = Trainer(model, TrainingArguments('out', gradient_accumulation_steps=8, report_to=[]), train_dataset=rows)"""


@pytest.mark.thorough
@pytest.mark.parametrize(("setup", "cell"), [(LIGHTNING, "trainer.fit(model, loader)"), (TRAINER, "trainer.train()")])
def test_a_librarys_step_is_traced(run, setup, cell):
    finding = run(f"X[333, 2] = 0\n{setup}", cell).reports[-1]["finding"]
    assert (finding["call"], finding["origin"]["came_with"]) == ("log", [333])


CHECKPOINT = (
    "x = torch.utils.checkpoint.checkpoint(lambda x: (model(x) * 0).sqrt(), x.cuda() + shift, use_reentrant=True)"
)
STOPPED = {
    "optimizer": (FUSED, loop(ROOT, STEP)),
    "cpu": ("model.cpu()", loop(ROOT, STEP).replace(".cuda()", "")),
    "stuck scaler": ("scaler = torch.GradScaler()", loop(ROOT, SCALED)),
    "closure": ("", loop("def closure():", textwrap.indent(ROOT, "    "), "    loss.backward()", "opt.step(closure)")),
    "autograd.grad": ("", loop(ROOT, "model.weight.data -= torch.autograd.grad(loss, model.weight)[0]")),
    "under %%time": ("", "%%time\n" + loop(ROOT, STEP)),
    "checkpoint": (
        "import torch.utils.checkpoint; shift = torch.zeros(4, device='cuda', requires_grad=True)",
        loop(CHECKPOINT, "loss = x.sum()", STEP),
    ),
}


@pytest.mark.colab
@pytest.mark.parametrize("name", STOPPED)
def test_a_bad_gradient_stops_before_the_update(run, living_kernel, name):
    assert run(*STOPPED[name], traced=False).reports[-1]["finding"]["message"].startswith("A gradient is")
    assert living_kernel.value(FINITE)


HEALTHY = {
    "mask": ("", loop("x = x.masked_fill(x > 1.99, -torch.inf).softmax(1)", MSE, STEP)),
    "replaced value": ("X[333, 2] = -1", loop("x = x.log().nan_to_num()", MSE, STEP)),
    "replaced gradient": (
        "",
        loop(
            ROOT, "opt.zero_grad(); loss.backward()", "for p in model.parameters(): p.grad.nan_to_num_()", "opt.step()"
        ),
    ),
    "gradient replaced in a function": (
        "def update():\n    for p in model.parameters(): p.grad.nan_to_num_()\n    opt.step()",
        loop(ROOT, "opt.zero_grad(); loss.backward(); update()"),
    ),
    "scaler": ("", loop(AMP, SCALED) + "\nassert scaler.get_scale() < 2**20"),
    "fused scaler": (FUSED, loop(AMP, SCALED)),
    "large gradient": ("", "(model.weight.sum() * 1e30).backward()"),
    "sparse": ("", "nn.Embedding(5, 2, sparse=True)(torch.tensor([1])).sum().backward()"),
    "torch.func": ("", "torch.func.vmap(torch.func.grad(torch.sin))(X[0])"),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_what_the_program_handles_is_no_finding(run, name):
    result = run(*HEALTHY[name])
    assert (result.error, result.reports) == (None, [])


@pytest.mark.simulated
def test_it_waits_once_a_step_changes_no_result_and_ends_with_its_cell(run, living_kernel):
    waits, weights = [], []
    for magic in ("%%cudadebug", "%%cudadebug --nan"):
        living_kernel.ok("%load_ext cudadoc", SETUP, "import ctypes; count = ctypes.CDLL(None).simcuda_counter")
        living_kernel.ok(f"{magic}\nfirst = count(b'syncs')\n{loop(MSE, STEP)}\nwaits = count(b'syncs') - first")
        waits.append(living_kernel.value("waits"))
        weights.append(living_kernel.value("model.weight.tolist()"))
    assert (waits[1] - waits[0], weights[1]) == (50, weights[0])
    living_kernel.ok(loop(ROOT, STEP))
    assert not living_kernel.value(FINITE)
