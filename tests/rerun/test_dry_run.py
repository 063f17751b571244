"""`%%cudadebug --dry-run`, in real kernels. Every loop here would take hours if it were not cut."""

import random

import pytest

from cudadoc.report import Report
from cudadoc.report.render import to_html
from cudadoc.report.render.style import AMBER, BLUE

DRY = "%%cudadebug --dry-run\n"
TOOLS = """import os, time, numpy as np, pandas as pd
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, SubsetRandomSampler, TensorDataset
from tqdm.auto import tqdm"""
TABLES = """class Rows(Dataset):
    def __init__(self, frame): self.frame = frame
    def __len__(self): return len(self.frame)
    def __getitem__(self, n): return {name: torch.tensor(self.frame[name].iloc[n]) for name in ('shop', 'label')}
df = pd.DataFrame({'shop': np.arange(300) % 50, 'label': np.arange(300) % 4})
PLANT
train, val = DataLoader(Rows(df[:250]), 10), DataLoader(Rows(df[250:]), 10)
model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 4)).cuda(); opt = torch.optim.Adam(model.parameters())
def fit(epochs):
    for epoch in tqdm(range(epochs)):
        for number, batch in enumerate(train):
            opt.zero_grad(); F.cross_entropy(model(batch['shop'].cuda()), batch['label'].cuda()).backward(); opt.step()
        torch.save(model.state_dict(), 'best.pt')
        if (epoch + 1) % 1000 == 0:
            for batch in val:
                F.cross_entropy(model(batch['shop'].cuda()), batch['label'].cuda())"""
UNTOUCHED = "[model[1].weight.tolist(), len(opt.state), os.listdir(), torch.get_rng_state().tolist(), 'done' in dir()]"
TENSORS = """torch.manual_seed(0); X, y = torch.randn(200, 4), torch.arange(200) % 3
model, table = nn.Linear(4, 3).cuda(), nn.Embedding(3, 4).cuda()
loader = DataLoader(TensorDataset(X, y), 8)"""
STEP = "F.cross_entropy(model(x.cuda()), t.cuda()).backward()"


def dry_run(notebook, setup, cell):
    notebook.ok(TOOLS, setup)
    result = notebook.ok(DRY + cell)
    (stored,) = result.reports
    assert stored == notebook.report()
    return Report.from_dict(stored)


def offenders(report):
    return sorted((each.field_name, each.index, each.row) for each in report.scan.offenders)


@pytest.mark.colab
def test_it_finds_the_faults_of_two_limits_in_two_splits_and_changes_nothing(guarded):
    guarded.ok(TOOLS, TABLES.replace("PLANT", "df.loc[217, 'shop'] = 50; df.loc[288, 'label'] = -1"))
    before = guarded.value(UNTOUCHED)

    report = dry_run(guarded, "pass", "fit(1_000_000); done = True")

    assert guarded.value(UNTOUCHED) == before
    assert offenders(report) == [("['label']", 38, "288"), ("['shop']", 217, "217")]
    assert (report.scan.scanned, report.scan.conclusive) == (300, True)
    first, second = report.dry_run.limits
    assert [limit.finding.bad_values for limit in (first, second)] == [[50], [-1]]
    assert [limit.advice[0].trial for limit in (first, second)] == ["passed", "passed"]
    assert (report.finding, report.advice) == (first.finding, first.advice)
    assert "the data breaks 2 limits" in str(report) and "run the dry run again" in to_html(report)
    assert "GPU" not in str(report) and "Replay" not in str(report)


def test_healthy_data_is_cleared_and_the_cell_does_not_count_as_run(guarded):
    report = dry_run(guarded, TABLES.replace("PLANT", ""), "fit(1_000_000); done = True")

    assert (report.finding, report.scan.offenders, report.scan.conclusive) == (None, [], True)
    assert "300 samples checked against 2 limits, and none is bad" in str(report)
    assert f"4px solid rgb({BLUE})" in to_html(report)
    assert [(limit.call, limit.valid.high) for limit in report.dry_run.limits] == [
        ("embedding", 49),
        ("cross_entropy", 3),
    ]
    history = "__import__('cudadoc.program.source.history').program.source.history"
    assert guarded.value(f"any('done' in cell.usage.may_bind for cell in {history}.runs)") is False


def test_it_states_all_that_it_could_not_judge(guarded):
    cell = f"""for i in range(0, 200, 8):
    F.cross_entropy(model(X[i : i + 8].cuda()), y[i : i + 8].cuda()).backward()
step = 0
while step < 10**9:
    for x, t in loader:
        x = table(model(x.cuda()).argmax(1))
        {STEP}
        if (step := step + 1) % 5000 == 0:
            list(val)
print("the end")"""

    report = dry_run(guarded, f"{TENSORS}\nval = DataLoader(TensorDataset(X, y), 8)", cell)

    assert (report.finding, report.scan.scanned, report.scan.conclusive) == (None, 200, False)
    assert f"4px solid rgb({AMBER})" in to_html(report)
    stored, computed, unmet, rest = report.dry_run.unjudged
    assert "line 3" in stored and "no field" in stored
    assert "`embedding`" in computed and "computes it" in computed
    assert unmet.startswith("`val`") and "could not cut" in rest
    assert all(sentence.replace("`", "")[:30] in str(report).replace("`", "") for sentence in (stored, computed))


@pytest.mark.parametrize(
    "coping",
    [
        "if t.max() > 2: continue",
        pytest.param("t[t == 255] = -100", marks=pytest.mark.thorough),
        pytest.param("x, t = x[t < 3], t[t < 3]", marks=pytest.mark.thorough),
        pytest.param("t = torch.tensor([min(each, 2) for each in t.tolist()])", marks=pytest.mark.thorough),
    ],
)
def test_a_value_that_the_program_copes_with_is_no_fault(guarded, coping):
    report = dry_run(guarded, f"{TENSORS}\ny[150] = 255", f"for x, t in loader:\n    {coping}\n    {STEP}")

    assert (report.finding, report.scan.offenders, report.scan.conclusive) == (None, [], False)
    assert len(report.dry_run.unjudged) == 1


LATE = f"for epoch in range(25):\n    for x, t in loader: {STEP}\n    if epoch % 10 == 9:\n        "
PARTS = "y[130] = 3; parts = [TensorDataset(X[n : n + 40], y[n : n + 40]) for n in range(0, 200, 40)]"
ROWS = "rows = [torch.ones(4 + n // 50).long() for n in range(200)]; pad = nn.utils.rnn.pad_sequence\n"
MAIN = f"""def main(step=0):
    while step < 10**9:
        for x, t in loader: {STEP}; step += 1
    table(y.cuda() + 1)"""
# The real run of each stops, at a value that the first steps do not show.
UNSEEN = {
    "a dataset for validation": (PARTS + "; held = parts[3]", f"{LATE}for x, t in DataLoader(held): {STEP}", "`held`"),
    "a tensor for validation": ("held = y.cuda() + 1", f"{LATE}table(held)", "`held`"),
    "a loader that was only looked at": (
        PARTS + "; val = DataLoader(parts[3])",
        f"shown = next(iter(val))\n{LATE}for x, t in val: {STEP}",
        "`val`",
    ),
    "many loaders": (
        "y[199] = 3",
        f"for n in range(200):\n    for x, t in DataLoader(Subset(loader.dataset, [n])): {STEP}",
        "rest",
    ),
    "code after an endless loop": (MAIN, "main()", "rest"),
    "padding": (
        ROWS + "loader = DataLoader(rows, 8, collate_fn=lambda batch: pad(batch, True, -1))",
        "for ids in loader: table(ids.cuda())",
        "collator",
    ),
    "a scale of sorted values": ("y[:100] = 0", "for x, t in loader: table(t.cuda() * 2)", "not clear"),
    "sorted names": (
        "loader = DataLoader([('abcd'[n // 50], 0) for n in range(200)], 8)",
        "for names, _ in loader: table(torch.tensor(['abcd'.index(name) for name in names]).cuda())",
        "not clear",
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize(("setup", "cell", "reason"), UNSEEN.values(), ids=UNSEEN)
def test_what_the_first_steps_cannot_show_is_not_cleared(guarded, setup, cell, reason):
    report = dry_run(guarded, f"{TENSORS}\n{setup}", cell)

    assert not report.scan.conclusive and reason in report.dry_run.unjudged[-1]


def test_a_risky_call_that_the_first_steps_never_reach_is_named_and_no_other(guarded):
    setup = f"""{TENSORS}
names, weights, criterion = 'abc', torch.ones(3).cuda(), nn.CrossEntropyLoss()
def extra(t): return table(t).sum()
def both(out, t): return sum(criterion(each, t) for each in (out, out))
def save(): torch.save(table.state_dict(), 'table.pt')"""
    cell = """for step, (x, t) in enumerate(loader):
    out, t = model(x.cuda()), t.cuda()
    if step < 0:
        loss = criterion(out, t)
    else:
        loss = criterion(out, t)
    if step % 100 == 99:
        print(loss.item(), names[t[0]], names.index('a'), X[step], out[:2], save())
    if step > 10:
        loss += extra(t)
        loss *= weights[t].mean()
        loss += F.nll_loss(out, t)
    (loss + both(out, t)).backward()"""

    report = dry_run(guarded, setup, cell)

    assert (report.scan.scanned, report.scan.conclusive) == (200, False)
    assert [each.split("`")[1] for each in report.dry_run.unjudged] == ["extra(t)", "weights[t]", "F.nll_loss(out, t)"]


@pytest.mark.parametrize(
    "part", ["branches.Branches.unreached", pytest.param("limits.Limits.note", marks=pytest.mark.thorough)]
)
def test_a_fault_of_its_own_clears_nothing(guarded, take_faults, part):
    breaks = f"__import__('cudadoc').rerun.worker.dry.{part} = None"

    report = dry_run(guarded, TENSORS, f"for x, t in loader: {STEP}\n{breaks}\ntable(y.cuda())")

    assert (report.scan.scanned, report.scan.conclusive) == (200, False)
    assert "a fault of its own" in report.dry_run.unjudged[-1] and "not callable" in take_faults()
    assert "not callable" in guarded.ok("%cudadoc").text
    guarded.ok("__import__('cudadoc').support.faults._recent.clear()")


@pytest.mark.thorough
def test_a_field_is_followed_through_a_scale_and_a_fractional_offset(guarded):
    setup = f"{TENSORS}\np = torch.rand(200) * 2 - 1; p[150] = 1.5; loader = DataLoader(TensorDataset(X, p), 8)"
    cell = "for x, t in loader: F.binary_cross_entropy(torch.full([8], 0.5).cuda(), t.cuda() * 0.5 + 0.5)"

    report = dry_run(guarded, setup, cell)

    assert ([each.index for each in report.scan.offenders], report.finding.bad_values) == ([150], [1.25])


FOLDS = f"""for fold in range(4):
    for rows in ([n for n in range(200) if n % 4 != fold], range(fold, 200, 4)):
        for x, t in DataLoader(Subset(data, rows), 8): {STEP}"""
FOUND = {
    "a loader for each pass": (PARTS, f"for n in range(5):\n    for x, t in DataLoader(parts[n], 8): {STEP}", 10),
    "folds": ("y[130] = 3; data = loader.dataset", FOLDS, 130),
    "next": (
        "y[130] = 3",
        f"for _ in range(99):\n    it = iter(loader)\n    for _ in range(len(loader)): x, t = next(it); {STEP}",
        130,
    ),
    "a cache of positions": (
        ROWS + "rows[130] = torch.ones(40).long(); cos = torch.ones(32).cuda(); loader = DataLoader(rows)",
        "for ids in loader: cos[torch.arange(ids.shape[1]).cuda()]",
        130,
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize(("setup", "cell", "index"), FOUND.values(), ids=FOUND)
def test_each_sample_is_read_once_however_the_loop_draws_it(guarded, setup, cell, index):
    report = dry_run(guarded, f"{TENSORS}\n{setup}", cell)

    assert [each.index for each in report.scan.offenders] == [index]
    assert (report.scan.scanned, report.scan.conclusive) == (200, True)


@pytest.mark.thorough
def test_a_sample_that_the_users_sampler_leaves_out_is_no_fault(guarded):
    setup = f"""{TENSORS}
class Labelled:
    def __iter__(self): return (n for n in range(200) if y[n] >= 0)
y[150] = -1; loader = DataLoader(loader.dataset, 8, sampler=Labelled())"""

    report = dry_run(guarded, setup, f"for x, t in loader: {STEP}")

    assert (report.scan.offenders, report.scan.scanned) == ([], 199) and "did not draw" in str(report)


@pytest.mark.thorough
def test_an_error_after_a_cut_is_not_laid_on_the_program(guarded):
    report = dry_run(guarded, TENSORS, "torch.cat([t for _, t in loader]) == y")

    assert "cut short" in report.dry_run.unjudged[-1]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "loader",
    [
        "DataLoader(Subset(TensorDataset(X, y), range(150)), 8)",
        "DataLoader(TensorDataset(X, y), 8, sampler=SubsetRandomSampler(range(150)))",
        "DataLoader(TensorDataset(X, y), 8, sampler=np.arange(150))",
        "DataLoader(TensorDataset(X, y), 8, sampler=torch.utils.data.WeightedRandomSampler([1] * 150 + [0] * 50, 99))",
    ],
)
def test_a_sample_that_no_loader_draws_is_no_fault(guarded, loader):
    report = dry_run(guarded, f"{TENSORS}\ny[150] = 255\nloader = {loader}", f"for x, t in loader: {STEP}")

    assert (report.scan.offenders, report.scan.scanned, report.scan.conclusive) == ([], 150, True)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(1, 12))])
def test_the_offenders_are_the_samples_at_which_the_real_loop_stops(guarded, seed):
    chance = random.Random(seed)
    offset, planted = chance.choice([0, 1]), sorted(chance.sample(range(200), chance.randint(1, 5)))
    options = chance.choice(["", ", shuffle=True", ", num_workers=2", ", collate_fn=lambda b: torch.stack(b)"])
    column, kind = chance.randrange(3), chance.choice(["long", "float"])
    setup = f"""{TENSORS}
rows = torch.stack([torch.arange(200) * (n + 1) % 7 + 10 for n in range(3)], 1).{kind}()
rows[:, {column}] = y + {offset}; rows[{planted}, {column}] = {chance.choice([-2, 4, 99])}
loader = DataLoader(rows, {chance.choice([4, 7, 16])}{options})"""
    cell = f"for b in loader:\n    table(b[:, {column}].long().cuda(){' - 1' * offset}).sum().backward()"

    report = dry_run(guarded, setup, cell)

    assert [each.index for each in report.scan.offenders] == planted
    assert report.finding.call == "embedding" and report.scan.conclusive
    assert guarded.run(cell).error.startswith("BadValueError")


@pytest.mark.thorough
def test_the_count_is_exact_beyond_the_samples_that_are_listed(guarded):
    setup = f"{TENSORS}\nloader = DataLoader(TensorDataset(torch.randn(9000, 4), torch.arange(9000) % 3 + 1), 8)"

    (limit,) = dry_run(guarded, setup, f"for x, t in loader: {STEP}").dry_run.limits

    assert (limit.scan.offender_count, limit.scan.value_counts) == (3000, {"3": 3000})
    assert [each.index for each in limit.scan.offenders] == list(range(2, 3000, 3))


@pytest.mark.thorough
def test_one_dataset_is_read_with_each_of_its_collators(guarded):
    scaled = "lambda rows: (torch.stack([x for x, _ in rows]), torch.stack([t * 2 for _, t in rows]))"
    setup = f"{TENSORS}\ny %= 2; y[150] = 2\nother = DataLoader(loader.dataset, 8, collate_fn={scaled})"

    report = dry_run(guarded, setup, f"for each in (loader, other):\n    for x, t in each: {STEP}")

    assert ([each.index for each in report.scan.offenders], report.finding.bad_values) == ([150], [4])


def test_an_interrupt_keeps_what_was_read(guarded):
    slow = """class Slow(Dataset):
    def __len__(self): return 10**9
    def __getitem__(self, n): return X[n % 200], y[n % 200]
loader = DataLoader(Slow(), 8)"""
    guarded.ok(TOOLS, TENSORS, slow)
    request = guarded.send(f"{DRY}for x, t in loader: {STEP}")
    guarded.until(lambda result: result.reports and result.reports[-1]["scan"]["scanned"])

    guarded.manager.interrupt_kernel()

    assert guarded.wait(request).error.startswith("KeyboardInterrupt")
    scan = guarded.report()["scan"]
    assert (scan["state"], scan["conclusive"], scan["total"]) == ("cancelled", False, 10**9) and scan["scanned"]
    assert guarded.value("len(__import__('psutil').Process().children())") == 0


@pytest.mark.thorough
def test_a_stream_is_read_and_gets_no_line_that_needs_a_length(guarded):
    stream = "class Stream(IterableDataset):\n    def __iter__(self): return zip(X, y)"
    setup = f"{TENSORS}\ny[150] = 5\n{stream}\nloader = DataLoader(Stream(), 8)"

    report = dry_run(guarded, setup, f"for x, t in loader: {STEP}")

    assert (report.finding.bad_values, offenders(report)) == ([5], [("[1]", 150, None)])
    assert not any(line.fix for line in report.advice if line.purpose == "fix")


@pytest.mark.thorough
def test_a_dataset_made_from_a_loop_that_was_cut_is_not_cleared(guarded):
    cell = f"""kept = [t for _, t in loader]
for x, t in DataLoader(TensorDataset(X[: 8 * len(kept)], torch.cat(kept)), 8): {STEP}"""

    report = dry_run(guarded, f"{TENSORS}\ny[150] = 5", cell)

    assert not report.scan.conclusive and "after a loop had been cut short" in str(report)


def test_a_cell_that_makes_its_own_model_and_loader_gets_a_tried_fix_and_starts_no_gpu(notebook):
    notebook.ok("%load_ext cudadoc\nimport torch\nimport torch.nn.functional as F\nfrom torch import nn")
    cell = f"model = nn.Linear(4, 3).cuda()\nbatches = DataLoader(data, 8)\nfor x, t in batches: {STEP}"

    report = dry_run(notebook, TENSORS.replace(".cuda()", "") + "\ny[150] = 9; data = loader.dataset; del loader", cell)

    assert (offenders(report), report.advice[0].trial) == ([("[1]", 150, None)], "passed")
    assert notebook.value("torch.cuda.is_initialized()") is False


TRAINER = """import datasets
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
ids, labels = np.random.RandomState(0).randint(1, 100, (400, 12)), np.arange(400) % 2
PLANT
data = datasets.Dataset.from_dict({'input_ids': ids.tolist(), 'label': labels.tolist()})
sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=1, intermediate_size=16)
model = BertForSequenceClassification(BertConfig(vocab_size=100, **sizes))
steps = dict(eval_strategy='steps', eval_steps=5000, gradient_accumulation_steps=4)
args = TrainingArguments('out', num_train_epochs=10**5, report_to=[], **steps)
first, last = data.select(range(350)), data.select(range(350, 400))
trainer = Trainer(model, args, train_dataset=first, eval_dataset=last)"""
MADE_IN_CELL = TRAINER[: TRAINER.index("sizes =")], TRAINER[TRAINER.index("sizes =") :] + "\ntrainer.train()\ndone = 1"
LIGHTNING = f"""{TENSORS}
import lightning
class Net(lightning.LightningModule):
    def __init__(self): super().__init__(); self.layer = nn.Linear(4, 3)
    def training_step(self, batch, _): return F.cross_entropy(self.layer(batch[0]), batch[1])
    def validation_step(self, batch, _): self.log('loss', self.training_step(batch, _))
    def configure_optimizers(self): return torch.optim.Adam(self.parameters())
net, labels = Net(), y[:50].clone()
PLANT
val = DataLoader(TensorDataset(X[:50], labels), 8)"""
FIT = "lightning.Trainer(max_epochs=10**5, num_sanity_val_steps=0, check_val_every_n_epoch=100).fit(net, loader, val)"


@pytest.mark.parametrize(
    ("setup", "cell", "plant", "samples"),
    [
        pytest.param(TRAINER, "trainer.train()", "", 400, id="healthy Trainer"),
        pytest.param(*MADE_IN_CELL, "", 400, id="a Trainer made in the cell", marks=pytest.mark.thorough),
        pytest.param(LIGHTNING, FIT, "", 250, id="healthy Lightning"),
        pytest.param(TRAINER, "trainer.train()", "labels[390] = 3", 400, id="Trainer", marks=pytest.mark.thorough),
        pytest.param(LIGHTNING, FIT, "labels[40] = 3", 250, id="Lightning", marks=pytest.mark.thorough),
    ],
)
def test_a_librarys_loop_is_cut_and_its_validation_is_read(guarded, setup, cell, plant, samples):
    pytest.importorskip("datasets")
    guarded.ok(TOOLS, setup.replace("PLANT", plant))
    files = guarded.value("[files for *_, files in os.walk('.')]")

    report = dry_run(guarded, "pass", cell)

    assert (report.scan.scanned, report.scan.conclusive) == (samples, True)
    assert [each.index for each in report.scan.offenders] == ([40] if plant else [])
    assert [line.trial for line in report.advice[:1]] == (["passed"] if plant else [])
    assert guarded.value("[files for *_, files in os.walk('.')]") == files


@pytest.mark.thorough
def test_a_sequence_that_is_too_long_for_a_librarys_model_gets_its_own_advice(guarded):
    pytest.importorskip("transformers")
    setup = """from transformers import GPT2Config, GPT2Model
model = GPT2Model(GPT2Config(vocab_size=50, n_positions=32, n_embd=8, n_layer=1, n_head=1)).cuda()
loader = DataLoader([torch.ones(40 if n == 130 else 8 + n % 9).long() for n in range(200)])"""

    report = dry_run(guarded, setup, "for ids in loader: model(ids.cuda())")

    assert [each.index for each in report.scan.offenders] == [130] and "The sequence is too long" in str(report)


@pytest.mark.colab
@pytest.mark.parametrize("flags", ["--dryrun", "--nan --dry-run", "now"])
def test_an_unknown_flag_runs_nothing(guarded, flags):
    result = guarded.run(f"%%cudadebug {flags}\nran = True")

    assert "--dry-run" in result.text + (result.error or "")
    assert guarded.value("'ran' in dir()") is False
