"""Warnings before a stopped cell runs again. In these notebooks, `|` parts the cells, and the last one is stopped."""

import re

import pytest

from tests.kernel import LOAD_PROTECTED

TOOLS = """import gc, weakref, numpy as np, pandas as pd, torch, torch.nn.functional as F
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset
def strays(): return torch.tensor([0, 1, 2, 0, 1, 2, 9, 0])
def net(classes=3): return nn.Sequential(nn.Linear(1, 4), nn.Linear(4, classes)).cuda()
class Rows(Dataset):
    def __init__(self, table): self.table = table
    def __len__(self): return len(self.table)
    def __getitem__(self, n): return torch.ones(1), int(self.table['label'].iloc[n])"""
DATA = "labels = strays()|ds = TensorDataset(torch.ones(8, 1), labels)|loader = DataLoader(ds, 2)"
MODEL = "model = net()|opt = SGD(model.parameters(), 0.1)"
STEP = "opt.zero_grad(); F.cross_entropy(model(x.cuda()), y.cuda()).backward(); opt.step()"
LOOP = f"for x, y in loader:\n    {STEP}"
PLAIN = f"{DATA}|{MODEL}|{LOOP}"
HEAD_ALONE = f"{DATA}|model = net()|opt = SGD(model[1].parameters(), 0.1)|{LOOP}"
FRAME = "df = pd.DataFrame({'label': strays()})|ds = Rows(df)|part = Subset(ds, range(8))"
IN_FUNCTION = f"def train():\n    for x, y in loader:\n        {STEP}"
IN_METHOD = f"class Coach:\n    def go(self):\n        for x, y in loader:\n            {STEP}\ncoach = Coach()"
REPAIR = "labels[6] = 0"
TRAINER = """import transformers
rows = [{'input_ids': [1, 2], 'labels': int(each)} for each in strays()]
def bert():
    sizes = dict(vocab_size=4, hidden_size=4, num_hidden_layers=0, num_attention_heads=1, num_labels=3)
    return transformers.BertForSequenceClassification(transformers.BertConfig(**sizes)).cuda()
args = transformers.TrainingArguments('out', per_device_train_batch_size=1, num_train_epochs=1, seed=1, report_to=[])
model = bert()"""
GOOD_ROWS = "rows = [each for each in rows if each['labels'] < 3]"


def scheduled(kind="LinearLR(opt, 1, 0, 8)", loop=LOOP, step="schedule.step()"):
    return f"{DATA}|{MODEL}|schedule = lr_scheduler.{kind}|{loop}; {step}"


@pytest.fixture(scope="module")
def loaded(living_kernel):
    living_kernel.ok(LOAD_PROTECTED)
    return living_kernel


class Story:
    """Runs a notebook up to its stop. Its cells have ids, and are numbered from 1 in the order of their first run."""

    def __init__(self, kernel, text, with_ids=True):
        self.kernel, self.cells, self._with_ids = kernel, text.split("|"), with_ids
        kernel.ok("%reset -f", "%reload_ext cudadoc", TOOLS)
        self._numbers, self._stopped = {}, len(self.cells)
        for number in range(1, self._stopped):
            assert self.run(number).error is None
        assert "device-side assert" in self.run(self._stopped).error

    def run(self, number, text=None):
        self._numbers[self.kernel.value("get_ipython().execution_count")] = number
        self.cells[number - 1] = text or self.cells[number - 1]
        return self.kernel.run(self.cells[number - 1], cell_id=f"{id(self)}-{number}" if self._with_ids else None)

    def then(self, text):
        """Runs new cells, and for a number that cell again. None of them may be warned."""
        for each in filter(None, text.split("|")):
            self.cells += [] if each.isdigit() else [each]
            result = self.run(int(each) if each.isdigit() else len(self.cells))
            assert result.error is None and "cudadoc" not in result.text
        return self

    def again(self, edited=None):
        """Runs the stopped cell, and returns each variable that it was warned of, with the cells to run."""
        self.result = self.run(self._stopped, edited)
        warnings = dict(re.findall(r"^cudadoc: `(\w+)` .*\n(.*)\n", self.result.text, re.MULTILINE))
        assert list(warnings) == self.kernel.report()["stale"]
        counts = {name: re.findall(r"In \[(\d+)\]", way) for name, way in warnings.items()}
        return {name: [self._numbers[int(count)] for count in each] for name, each in counts.items()}


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("text", "repairs", "expected"),
    [
        thorough(PLAIN, "model = net(10)", {"opt": [5]}),
        (PLAIN, "model[1] = nn.Linear(4, 10).cuda()", {"opt": [5]}),
        thorough(PLAIN, "labels = labels % 3", {"loader": [2, 3]}),
        (PLAIN, "labels = labels % 3|3", {"loader": [2, 3]}),
        thorough(PLAIN, "ds = Subset(ds, range(6))", {"loader": [3]}),
        thorough(
            f"{DATA}|W = torch.ones(1, 3).cuda().requires_grad_()|opt = SGD([W])|{LOOP}".replace("model(", "W * ("),
            "W = torch.ones(1, 10).cuda().requires_grad_()",
            {"opt": [5]},
        ),
        thorough(PLAIN, "kept = model; model = net(10)|labels = labels % 3|2", {"loader": [3], "opt": [5]}),
        thorough(PLAIN, "4|5|model = net(10)", {"opt": [5]}),
        thorough(HEAD_ALONE, "model[1] = nn.Linear(4, 10).cuda()", {"opt": [5]}),
        thorough(f"{DATA}|{MODEL}|{IN_FUNCTION}|train()", "model = net(10)", {"opt": [5]}),
        (f"{DATA}|{MODEL}|{IN_METHOD}|coach.go()", "model = net(10)", {"opt": [5]}),
        (
            f"{FRAME}|loaders = dict(a=DataLoader(part, 2))|{MODEL}|{LOOP.replace('loader', 'loaders[chr(97)]')}",
            "df = df % 3",
            {"loaders": [2, 3, 4]},
        ),
        thorough(
            PLAIN.replace("strays()", "strays().numpy()").replace(", labels)", ", torch.from_numpy(labels)[:8])"),
            "labels = labels % 3",
            {"loader": [2, 3]},
        ),
        (scheduled(), REPAIR, {"schedule": [5, 6]}),
        thorough(scheduled("OneCycleLR(opt, 0.1, 8)"), REPAIR, {"schedule": [6]}),
        thorough(scheduled("StepLR(opt, 4)"), REPAIR, {"schedule": [5, 6]}),
        thorough(scheduled("ReduceLROnPlateau(opt)", step="schedule.step(1)"), f"{REPAIR}|5", {"schedule": [6]}),
        thorough(scheduled("ConstantLR(opt, 1)"), "model = net(10)", {"opt": [5, 6]}),
    ],
)
def test_a_stale_variable_is_named_with_the_cells_that_mend_it(loaded, text, repairs, expected):
    story = Story(loaded, text).then(repairs)

    assert story.again(f"{text.split('|')[-1]}\n1 / 0") == expected  # a good run would end the watch

    story.then("|".join(map(str, sorted({number for each in expected.values() for number in each}))))
    assert story.again(text.split("|")[-1]) == {}
    assert story.result.error is None


@pytest.mark.parametrize(
    ("text", "repairs"),
    [
        (PLAIN, f"{REPAIR}|other = net()|spare = SGD(other.parameters())|other = net()|first = DataLoader([0])"),
        thorough(f"{DATA}|{MODEL.replace('|', ';')}\n{LOOP}", f"{REPAIR}|model = net(10)"),
        (HEAD_ALONE, f"{REPAIR}|4|5|model = nn.Sequential(model)"),
        thorough(PLAIN, "model[1] = nn.Linear(4, 10).cuda()|opt = SGD(model[1].parameters())"),
        thorough(PLAIN, "model[1] = nn.Linear(4, 10).cuda()|opt.add_param_group({'params': model[1].parameters()})"),
        thorough(PLAIN, "model[1] = nn.Linear(4, 10).cuda().requires_grad_(False)"),
        thorough(PLAIN, "ds = Subset(ds, range(6))|3"),
        (PLAIN, f"{REPAIR}|inputs, labels = next(iter(loader))|part = loader.dataset|part = Subset(ds, [0])|del ds"),
        thorough(PLAIN, f"{REPAIR}|labels = labels.cuda()|model = model.cuda()"),
        thorough(PLAIN, f"{REPAIR}|for inputs, labels in loader: pass"),
        thorough(PLAIN, "labels = labels % 3|ds.tensors = ds.tensors[0], labels"),
        (f"{DATA}|model = net()|{IN_FUNCTION}\nopt = SGD(model.parameters())\ntrain()", "model = net(10)"),
        thorough(
            f"{DATA.replace('|loader', '|model = net()|opt = SGD(model.parameters())|loader')}\n{LOOP}",
            "ds = Subset(ds, [0])",
        ),
        (scheduled("LambdaLR(opt, lambda _: 1)"), REPAIR),
        thorough(scheduled("ReduceLROnPlateau(opt)", step="schedule.step(1)"), REPAIR),
        thorough(scheduled(), f"{REPAIR}|schedule.last_epoch = 0"),
        thorough(
            scheduled(loop=f"for _ in range(2): opt.step(); schedule.step()|{LOOP}", step="print(schedule)"), REPAIR
        ),
        thorough(scheduled(loop=f"n = 0|while n < 8:\n    x, y = ds[n : n + 2]; {STEP}; n += 2"), REPAIR),
    ],
)
def test_nothing_is_said_when_all_is_well(loaded, text, repairs):
    story = Story(loaded, text).then(repairs)

    assert story.again() == {}
    assert story.result.error is None and "cudadoc" not in story.result.shown


@pytest.mark.parametrize(
    ("first_line", "expected"),
    [
        ("ds = Subset(ds, range(6))", {"loader": [3]}),
        thorough("model[1] = nn.Linear(model[1].in_features, 10).cuda()", {"opt": [5]}),
        thorough("model = net(10)", {"opt": [5]}),
        thorough(f"{REPAIR}; ds = ds; labels = labels.long()", {}),
        thorough("model = net(10); model = nn.Sequential(model); opt = SGD(model.parameters())", {}),
        thorough(f"{REPAIR}; model = nn.Sequential(model); labels = labels.cuda()", {}),
    ],
)
def test_a_repair_at_the_top_of_the_cell_itself(loaded, first_line, expected):
    story = Story(loaded, PLAIN, with_ids=False)

    assert story.again(f"{first_line}\n{LOOP}") == expected


@pytest.mark.colab
def test_the_watch_outlasts_other_stops_and_ends_with_a_good_run(loaded):
    story = Story(loaded, PLAIN).then("ds = Subset(ds, range(6))")
    assert "device-side assert" in loaded.run("F.embedding(labels.cuda(), model[0].weight)").error

    assert story.again() == story.again() == {"loader": [3]}
    assert "SyntaxError" in story.run(6, "for x in").error
    assert "cudadoc: `loader`" not in story.run(6, "import cudadoc\nif loader is None: cudadoc.resume()").text
    story.then(REPAIR)
    assert story.again(LOOP) == {"loader": [3]}
    assert story.result.error is None

    assert story.then("model = net()").run(6).text == ""


def test_a_resume_to_the_end_is_a_good_run(loaded):
    many = "labels = torch.arange(400) % 3; labels[390] = 9|ds = TensorDataset(torch.ones(400, 1), labels)"
    story = Story(loaded, f"{many}|loader = DataLoader(ds, 4)|{MODEL}|{LOOP}")

    assert "ran to its end" in loaded.ok("%cudadoc resume").text

    assert story.then("model = net(10)").run(6).text == ""


@pytest.mark.thorough
def test_a_cell_that_also_makes_the_model_is_not_to_run_whole(loaded):
    story = Story(loaded, scheduled().replace("|opt", "\nopt").replace("|schedule", "\nschedule"))

    assert story.then(REPAIR).again() == {"schedule": [4]}
    assert "(only what makes `opt` and `schedule`)" in story.result.text


@pytest.mark.thorough
def test_what_accelerate_has_prepared(loaded):
    prepare = "import accelerate; model, opt, loader = accelerate.Accelerator().prepare(model, opt, loader)"
    story = Story(loaded, f"{DATA}|{MODEL}|{prepare}|{LOOP}")

    story.then("ds = Subset(ds, range(6))|model[1] = nn.Linear(4, 10).cuda()")

    assert story.again() == {"loader": [3, 6], "opt": [5, 6]}


@pytest.mark.colab
def test_a_timed_cell(loaded):
    story = Story(loaded, PLAIN)
    story.then(f"{REPAIR}|6|labels[6] = 9").run(6, f"%%time\n{LOOP}")

    assert story.then("model = net(10)").again() == {"opt": [5]}


def test_nothing_is_kept_alive_or_run(loaded):
    spy = "class Spy(Dataset):\n    def __getattribute__(self, name): asked.append(name)\nasked = []; spy = Spy()"
    story = Story(loaded, PLAIN).then(f"{spy}|ds.spy = spy|old = [weakref.ref(each) for each in (ds, model, opt)]")

    story.then("torch.utils.swap_tensors(labels, labels % 3)|2|3|4|5|gc.collect()")

    assert loaded.value("[each() is None for each in old]") == [True] * 3
    assert story.again() == {}
    assert loaded.value("asked") == []


@pytest.mark.colab
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("options", "repairs", "expected"),
    [
        ("", GOOD_ROWS, {"trainer": [3]}),
        ("", f"{GOOD_ROWS}|trainer.train_dataset = rows", {}),
        ("", "rows[6]['labels'] = 0|model = bert()", {"trainer": [3]}),
        ("", "rows[6]['labels'] = 0|model.classifier = nn.Linear(4, 3).cuda()", {"trainer": [3]}),
        ("optimizers=(opt, schedule)", "rows[6]['labels'] = 0", {"trainer": [2, 3]}),
    ],
)
def test_the_trainer(loaded, options, repairs, expected):
    own = "opt = SGD(model.parameters()); schedule = transformers.get_linear_schedule_with_warmup(opt, 0, 8)"
    trainer = f"trainer = transformers.Trainer(model, args, train_dataset=rows, {options})"
    story = Story(loaded, f"{TRAINER}|{own}|{trainer}|trainer.train()").then(repairs)

    assert story.again() == expected
    if not expected:  # a schedule that the Trainer has made itself begins again
        assert loaded.value("trainer.lr_scheduler.last_epoch") == 7


@pytest.mark.thorough
def test_a_split_of_a_mapped_dataset(loaded):
    pytest.importorskip("datasets")
    splits = "import datasets; splits = datasets.DatasetDict(train=datasets.Dataset.from_list(rows))"
    trainer = "trainer = transformers.Trainer(model, args, train_dataset=train)"
    story = Story(loaded, f"{TRAINER}|{splits}|train = splits['train']|{trainer}|trainer.train()")

    assert story.then("splits = splits.filter(lambda row: row['labels'] < 3)").again() == {"trainer": [3, 4]}
    assert story.then("3|4").again() == {}
