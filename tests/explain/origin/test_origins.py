"""Trails, samples and scans, under the guard so that one kernel serves them all."""

import pytest

PHOTOS = """
from torch.utils.data import DataLoader, Dataset, Subset
class Photos(Dataset):
    def __init__(self):
        self.paths = [f"photo_{n}.png" for n in range(90)]
        self.labels = [{41: 7, 4: 9, 8: 9}.get(n, n % 3) for n in range(90)]
    def __len__(self):
        return 90
    def __getitem__(self, n):
        return {"ids": torch.tensor([7, 9, n]), "label": self.labels[n]}
photos = Photos()
"""
TRAIN = "for batch in loader:\n    F.cross_entropy(torch.zeros(len(batch['ids']), 3).cuda(), batch['label'].cuda())"


def origin_of(notebook, cell):
    assert notebook.run(cell).reports
    report = notebook.report("replay")
    assert report["replay"]["state"] == "reproduced", report["replay"]
    return report["finding"]["origin"]


def lines(origin):
    return [step["site"]["code"] for step in origin["trail"]]


@pytest.mark.parametrize("workers", [pytest.param(0, marks=pytest.mark.thorough), 2])
def test_the_sample_is_exact_through_shuffling_and_subsets(guarded, workers):
    subset = "Subset(Subset(photos, range(1, 90, 2)), range(44, 0, -1))"
    guarded.ok(PHOTOS, f"loader = DataLoader({subset}, 4, shuffle=True, num_workers={workers})")

    origin = origin_of(guarded, TRAIN)

    assert (origin["samples"], origin["sample_files"], origin["dataset"]) == ([41], ["photo_41.png"], "photos")
    assert guarded.report()["advice"][0]["cause"] == "stray_samples"


@pytest.mark.colab
def test_the_scan_lists_every_offender_without_running_the_cell(guarded):
    guarded.ok(PHOTOS)
    only_in_kernel = "assert __import__('os').environ.get('CUDA_VISIBLE_DEVICES') != '-1'\n"
    report = guarded.run(f"{only_in_kernel}loader = DataLoader(photos, 4, shuffle=True)\n{TRAIN}").reports[0]
    assert report["scan"]["state"] == "not_run"

    guarded.click("Find all bad samples")
    scan = guarded.until(lambda result: result.reports and result.reports[-1]["scan"]["state"] != "running").reports[
        -1
    ]["scan"]

    assert (scan["state"], scan["field_name"], scan["scanned"]) == ("done", "['label']", 90)
    assert [(each["index"], each["file"]) for each in scan["offenders"]] == [(n, f"photo_{n}.png") for n in (4, 8, 41)]
    assert scan["value_counts"] == {"9": 2, "7": 1}


def test_no_loader_no_scan(guarded):
    assert guarded.run("F.one_hot(torch.tensor([3]).cuda(), 3)").reports[0]["scan"] is None


def test_the_trail_follows_the_bad_element_and_no_other(guarded):
    cell = """
good = torch.arange(4).cuda()
other = torch.zeros(4, dtype=torch.long).cuda()
other[2] = 50
other[0] = 1
joined = torch.cat([good, other]).view(2, 4).T
shifted = joined.int() + 1
torch.ones(9).cuda()[shifted]
"""
    origin = origin_of(guarded, cell)

    assert lines(origin) == [
        "other[2] = 50",
        "joined = torch.cat([good, other]).view(2, 4).T",
        "shifted = joined.int() + 1",
    ]
    assert origin["variable"] is None


def test_the_first_nan_has_its_module_and_step_even_in_a_long_loop(guarded):
    guarded.ok(
        "class Root(nn.Module):\n    def forward(self, x):\n        return x.sqrt()",
        "net = nn.Sequential(nn.Identity(), nn.Sequential(Root()), nn.Sigmoid())\nx = torch.tensor([1500.0]).cuda()",
    )

    loop = "for step in range(2000):\n        x = x - 1\n        torch.bernoulli(net(x))"

    origin = origin_of(guarded, f"try:\n    {loop}\nexcept IndexError:\n    pass")  # caught, so it runs from the top

    first = origin["first_non_finite"]
    assert (first["op"], first["module"], first["step"]) == ("aten::sqrt", "net.1.0", 1500)
    assert len(origin["trail"]) <= 8


def test_a_mask_of_minus_infinity_is_not_the_first_nan(guarded):
    cell = "scores = torch.ones(3).cuda()\nscores = scores.masked_fill(scores > 0, -torch.inf)\n"
    cell += "scores.softmax(0).multinomial(1)"

    origin = origin_of(guarded, cell)

    assert origin["first_non_finite"]["op"] == "aten::_softmax"
    assert "masked_fill" in lines(origin)[0]


def test_a_failure_in_backward_names_the_forward_line(guarded):
    guarded.ok("values, slots = torch.ones(1, device='cuda', requires_grad=True), torch.tensor([1]).cuda()")

    origin = origin_of(guarded, "x = torch.zeros(3).cuda()\nx[slots] = values\nslots.data += 5\nx.sum().backward()")

    assert (origin["forward_site"]["code"], origin["index_changed"]) == ("x[slots] = values", True)


def test_earlier_cells_are_followed_through_shared_storage(guarded):
    guarded.ok(
        "labels = torch.zeros(6, dtype=torch.long).cuda()\nnoise = torch.ones(2)", "tail = labels[3:]", "tail[0] = 4"
    )

    origin = origin_of(guarded, "F.one_hot(labels, 3)")

    assert origin["variable"] == "labels"
    assert lines(origin) == ["labels = torch.zeros(6, dtype=torch.long).cuda()", "tail = labels[3:]", "tail[0] = 4"]
    assert all(step["inferred"] for step in origin["trail"])


@pytest.mark.thorough
def test_the_scan_reaches_the_loader_inside_a_trainer(guarded):
    guarded.ok("""
from transformers import Trainer, TrainingArguments
class Model(nn.Linear):
    def forward(self, x, labels):
        return {"loss": F.cross_entropy(super().forward(x), labels)}
rows = [{"x": torch.ones(2), "labels": 5 if n in (3, 20) else 1} for n in range(30)]
trainer = Trainer(Model(2, 2), TrainingArguments("out", report_to=[], disable_tqdm=True), train_dataset=rows)
""")
    guarded.run("trainer.train()")

    scan = guarded.ok("%cudadoc scan").reports[-1]["scan"]

    assert (scan["dataset"], [each["index"] for each in scan["offenders"]]) == ("rows", [3, 20])


def test_a_nan_behind_an_index_is_told(guarded):
    cell = "zero = torch.zeros(3).cuda()\nratio = zero / zero\nbins = torch.bucketize(ratio, torch.ones(2).cuda())\n"

    origin = origin_of(guarded, cell + "torch.ones(2).cuda()[bins]")

    assert origin["from_non_finite"]
    assert origin["first_non_finite"]["site"]["code"] == origin["made_at"]["code"] == "ratio = zero / zero"


def test_a_replay_tells_the_model_from_the_loop(guarded):
    guarded.ok("class Shift(nn.Module):\n    def forward(self, ids):\n        return ids + 2")

    origin = origin_of(guarded, "ids = torch.arange(3).cuda() * 1\nF.one_hot(Shift()(ids), 3)")

    assert (origin["made_by"], origin["made_at"]["code"]) == ("model", "return ids + 2")


POLICY = "policy = nn.Linear(4, 2).cuda()\nopt = torch.optim.SGD(policy.parameters(), 0.1)\nx = torch.ones(1, 4).cuda()"
TRAINING = """
def draw(net):
    return net(x).softmax(1).multinomial(1)
def spoil(net, optimizer):
    (net.weight * torch.nan).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
def train(net):
    own_opt = torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(2):
        draw(net)
        (net.weight * torch.nan).sum().backward()
        own_opt.step()
"""


@pytest.mark.parametrize(
    ("cell", "step"),
    [
        ("train(policy)", "own_opt.step()"),
        ("spoil(policy, opt)\ndraw(policy)\ntrain(policy)", "optimizer.step()"),
        ("spoil(policy, opt)\nsampling.draw(policy, x)", "optimizer.step()"),
    ],
)
def test_bad_weights_and_their_last_step_are_found_through_functions_and_files(guarded, cell, step):
    (guarded.folder / "sampling.py").write_text("def draw(net, x):\n    return net(x).softmax(1).multinomial(1)\n")
    guarded.ok(f"import sampling\n{POLICY}", TRAINING)

    origin = guarded.run(cell).reports[-1]["finding"]["origin"]

    assert (origin["non_finite_parameters"], origin["parameters_changed_at"]["code"]) == (["policy.weight"], step)


def test_the_line_that_computes_a_field_within_a_map_is_a_step(guarded):
    pytest.importorskip("datasets")
    guarded.ok("""
import datasets
stars = [1, 2, 3, 9] * 2
def add_label(row):
    row["words"] = 2
    row["label"] = row["stars"] - 1
    return row
rows = datasets.Dataset.from_dict({"stars": stars}).map(add_label)
rows = rows.map(lambda row: {"ids": 1})
loader = torch.utils.data.DataLoader(rows, 4)
""")

    origin = guarded.run(TRAIN).reports[-1]["finding"]["origin"]

    assert (origin["made_by"], origin["made_at"]["code"]) == ("transform", 'row["label"] = row["stars"] - 1')
    assert lines(origin)[0].startswith("stars =") and not any(
        "ids" in line or "words" in line for line in lines(origin)
    )


def test_reloading_neither_repeats_nor_loses_a_run(guarded):
    guarded.ok("from cudadoc.program.source import history", "y = 0", "y -= 1", "%reload_ext cudadoc", "y -= 1")
    guarded.ok("%unload_ext cudadoc", "y += 5", "%load_ext cudadoc")

    texts = guarded.value("[cell.text for cell in history.typed() if cell.text.startswith('y')]")

    assert texts == ["y = 0", "y -= 1", "y -= 1", "y += 5"]
