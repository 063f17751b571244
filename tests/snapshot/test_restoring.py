"""What a restore hands over and what it says, with host tensors."""

import os
import re
import signal
import sys
import threading
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest

from cudadoc.program.source.cell import Cell
from cudadoc.sandbox import forked
from cudadoc.snapshot import Stopped, quiet, restore
from cudadoc.snapshot.archive import Archive
from cudadoc.snapshot.loading import Loader
from cudadoc.support import home
from tests.snapshot.in_process import Kernel

TRAINED = """
import torch
from torch import nn
model = nn.Linear(4, 2)
opt = torch.optim.Adam(model.parameters())
schedule = torch.optim.lr_scheduler.StepLR(opt, 1)
losses = []
history = {"loss": losses}
model(torch.ones(4)).sum().backward(); opt.step(); schedule.step()
"""
TIED = "opt.param_groups[0]['params'][0] is model.weight"


@pytest.fixture
def restarted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def restarted(*cells):
        Kernel(tmp_path).run(*cells[:-1]).fail(cells[-1])
        return Kernel(tmp_path)

    return restarted


@pytest.mark.parametrize("order", ["model opt schedule losses history", "schedule history opt model losses"])
@pytest.mark.colab
def test_separate_commands_keep_the_ties(restarted, order):
    kernel = restarted(TRAINED, "model.eval()")

    for name in order.split():
        kernel.restore(name)

    assert kernel.value(f"{TIED} and schedule.optimizer is opt and history['loss'] is losses")


def test_an_optimizer_is_held_back_from_a_model_that_was_built_anew(restarted):
    kernel = restarted(TRAINED, "model.eval()").run("import torch\nmodel = torch.nn.Linear(4, 2)")

    told = kernel.restore()

    assert not {"opt", "schedule"} & kernel.variables.keys()
    assert kernel.value("int(opt_saved_state['state'][0]['step'])") == 1
    kernel.restore(*re.search("--overwrite (model opt)", told)[1].split(), overwrite=True)
    assert kernel.value(TIED)


@pytest.mark.parametrize(
    "way", ["sys.path.append('src')\nimport nets", "os.chdir('src'); sys.path.insert(0, '')\nimport space.nets as nets"]
)
@pytest.mark.colab
def test_a_class_is_imported_from_where_it_was(restarted, tmp_path, monkeypatch, way):
    (tmp_path / "src/space").mkdir(parents=True)
    (tmp_path / "src/width.txt").write_text("4")
    (tmp_path / "src/nets.py").write_text(source := "import torch\nclass Net(torch.nn.Linear): pass\n")
    (tmp_path / "src/space/nets.py").write_text(source + "open('width.txt').close()")
    monkeypatch.setattr(quiet, "threads_at_work", lambda: False)  # pytest-xdist has a thread of its own
    path = list(sys.path)
    monkeypatch.setattr(sys, "path", list(path))
    kernel = restarted(f"import os, sys\n{way}", TRAINED.replace("nn.Linear", "nets.Net"), "model.eval()")
    sys.path[:], _ = path, os.chdir(tmp_path)
    for name in {"nets", "space", "space.nets"} & sys.modules.keys():
        del sys.modules[name]

    told = kernel.restore()

    assert kernel.value(f"{TIED} and type(model) is nets.Net"), told
    assert (sys.path, os.getcwd(), "working folder" in told) == (path, str(tmp_path), "chdir" in way)


GONE = "import sys, types\ngone = sys.modules['gone'] = types.ModuleType('gone')\n"
GONE += "exec('import torch\\nclass Net(torch.nn.Linear): pass', vars(gone))\n"
OPTIMIZE = "\nopt = torch.optim.SGD(weights); schedule = torch.optim.lr_scheduler.StepLR(opt, 1)"


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        ("model = gone.Net(2, 2); weights = list(model.parameters())", "belongs to model, which is not restored"),
        ("a, b = nn.Linear(2, 2), {1: gone.Net(2, 2)}; weights = a.bias, b[1].bias", "belongs to b, which is not"),
        ("weights = nn.Linear(2, 2).parameters()", "trains weights that no saved variable holds"),
    ],
)
def test_an_optimizer_never_comes_back_without_its_model(restarted, cell, reason):
    kernel = restarted("import torch\nfrom torch import nn\n" + GONE + cell + OPTIMIZE, "opt")
    del sys.modules["gone"]

    told = kernel.restore()

    assert f"Not restored: opt, schedule, which {reason}" in told
    assert not {"opt", "schedule"} & kernel.variables.keys()
    assert "model =" not in cell or kernel.value("list(model_saved_state)") == ["weight", "bias"]


def test_an_optimizer_comes_back_with_weights_that_never_had_a_model(restarted):
    both = (
        "weights = [nn.Parameter(torch.ones(2))]\nown = {'w': weights.pop()}\nown['opt'] = torch.optim.SGD([own['w']])"
    )
    kernel = restarted(TRAINED, both, "inner = torch.optim.SGD([torch.ones(2, requires_grad=True)])", "model")

    assert "Not restored" not in kernel.restore()


def test_no_later_stop_costs_the_weights_that_a_stopped_cell_trained(tmp_path):
    kernel = Kernel(tmp_path).run(TRAINED)
    for cell in ("model.weight.data.fill_(7)", "model.weight.data.fill_(float('nan'))", "model"):
        kernel.stop(cell)
    kernel.state.close()

    restarted = Kernel(tmp_path)
    restarted.restore(earlier=True)

    assert restarted.value("model.weight.unique().tolist()") == [7]
    assert len(list((home.root() / "state").iterdir())) == 3


@pytest.mark.colab
def test_the_state_at_a_stop_has_only_what_has_changed_and_a_step_reads(tmp_path):
    cell = "import numpy\nrows, array = [str(n) for n in range(10**5)], numpy.random.rand(10**6)"
    kernel = Kernel(tmp_path).run(TRAINED.replace("4", "100_000"), cell)
    kernel.stop("opt.step()")

    saved = kernel.state.take_at_stop({"mine": kernel.value("model, opt, rows, array")})

    files = [Path(path) for path in saved.archives(float("inf"), threading.Event(), {})]
    model, opt, *data = Loader(list(map(Archive, files)), {}).variables("reached")["mine"]
    assert model.weight.equal(kernel.value("model.weight")) and not opt.state
    assert data[0] == kernel.value("rows") and (data[1] == kernel.value("array")).all()
    assert 800_000 < sum(path.stat().st_size for path in files) < 900_000
    saved.close()
    kernel.state.close()
    assert not files[0].parent.exists()


def test_replacing_a_model_names_the_optimizer_that_is_left_behind(restarted):
    kernel = restarted(TRAINED, "model.eval()")
    kernel.restore()
    saved = kernel.value("model.weight.tolist()")
    kernel.run("opt.step()")

    assert "Still tied to the model that was replaced: opt" in kernel.restore("model", overwrite=True)
    kernel.restore("opt", overwrite=True)
    assert kernel.value(f"{TIED}, model.weight.tolist()") == (True, saved)


@pytest.mark.colab
def test_hooks_come_back_and_new_ones_do_not_replace_them(restarted):
    hooks = "model.register_forward_hook(lambda *_: losses.append('forward'))\n"
    kernel = restarted(TRAINED, hooks + "opt.register_step_post_hook(lambda *_: losses.append('step'))", "model.eval()")
    kernel.run("import torch\ntorch.utils.hooks.RemovableHandle.next_id = 0").restore()

    kernel.run("for _ in range(500): model.register_forward_hook(lambda *_: None)\nmodel(torch.ones(4)); opt.step()")

    assert kernel.value("losses") == ["forward", "step"]


def test_the_text_is_short_and_names_the_losses_first(restarted):
    setup = "from numpy import *\nstream = (n for n in [1])"
    kernel = restarted(TRAINED, setup, "score = 1\nmodel.eval()")

    lines = kernel.restore().splitlines()

    assert lines[1:] == [
        "  Not restored: stream, which held an object of type generator, which cannot be saved.",
        "  Any training done inside the failing cell is lost, and so is what it made: score.",
        lines[3],
    ]
    assert re.fullmatch(r"  Restored: model, opt, schedule, .{,300}; also \d{3} imports and definitions\.", lines[3])
    assert kernel.value("arange(2).tolist()") == [0, 1]


@pytest.mark.colab
def test_only_what_comes_back_is_promised(tmp_path):
    holder = "class Learner: pass\nlearn = Learner()\nlearn.model, learn.batches = nn.Linear(2, 2), (n for n in [1])"

    saved = Kernel(tmp_path).run(TRAINED, holder).fail("learn.model, model", lost=True)

    assert saved.restorable == ["model", "opt"]
    assert "learn_saved_state has 2 tensors of the model in learn" in Kernel(tmp_path).restore()


def test_a_class_that_is_only_called_trainer_is_no_obstacle(restarted):
    kernel = restarted("class Trainer: pass\ntrainer = Trainer()\ntrainer.callbacks = 5", "trainer.callbacks")
    kernel.restore()

    assert kernel.value("trainer.callbacks") == 5


def test_paged_optimizer_state_is_not_passed_off_as_host_memory(restarted):
    kernel = restarted(TRAINED, "opt.state[model.weight]['exp_avg'].is_paged = True", "opt.step()")

    assert "Not restored: opt, schedule, which held the paged state" in kernel.restore()
    assert "model" in kernel.variables


HOOKS = """
import os, signal, threading
class Hooked:
    def __init__(self, file, act):
        self.file, self.act, self.thread = file, act, threading.Thread()
    def __getstate__(self):
        self.act()
        return {"text": self.file.read()}
with open("data.txt", "w") as out:
    out.write("abc")
calls = []
polite = Hooked(open("data.txt"), lambda: (calls.append(1), open("touched", "w")))
rude = Hooked(None, lambda: os.kill(os.getpid(), signal.SIGKILL))
"""


@pytest.mark.skipif(not forked.AVAILABLE, reason="hooks run only in a fork")
@pytest.mark.colab
def test_hooks_run_where_they_can_change_nothing_and_a_crash_costs_only_their_object(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kernel = Kernel(tmp_path).run(TRAINED, HOOKS, "import numpy\nlarge = numpy.ones(10**6)")

    kernel.run("""
first, last = Hooked(None, rude.act), Hooked(open("data.txt"), int)
signal.signal(signal.SIGCHLD, lambda *_, kernel=os.getpid(): os.getpid() == kernel or open("handled", "w"))""")

    try:
        kernel.fail("first, polite, rude, last").archives(float("inf"), threading.Event(), {})
    finally:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    assert (kernel.value("calls, polite.file.read()"), os.listdir(tmp_path)) == (([], "abc"), ["data.txt"])
    restarted = Kernel(tmp_path)
    assert "Not restored: rude, first" in restarted.restore()
    assert restarted.value(f"polite.text, last.text, {TIED}, large.sum()") == ("abc", "abc", True, 10**6)


def test_where_nothing_contains_them_no_hook_runs_and_a_plain_model_comes_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(forked, "AVAILABLE", False)
    noisy = "class Noisy(nn.Linear):\n    def __del__(self): calls.append(2)\nnoisy = Noisy(2, 2)"
    kernel = Kernel(tmp_path).run(TRAINED, HOOKS, noisy, "flawed = nn.Linear(2, 2); flawed.part = polite")

    saved = kernel.fail("polite, rude", lost=True)

    assert (kernel.value("calls"), os.listdir(tmp_path), saved.restorable) == ([], ["data.txt"], [])
    restarted = Kernel(tmp_path)
    assert "only its own code can save" in restarted.restore()
    assert restarted.value(TIED)


@pytest.mark.colab
def test_no_code_of_a_librarys_objects_runs_before_a_cell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kernel = Kernel(tmp_path).run(
        TRAINED,
        "import collections, numpy, pandas\nfrom PIL import Image\nimage = Image.new('L', (2, 2))",
        "frame = pandas.DataFrame({'a': [1], 's': ['x']}); counts = collections.UserDict(a=numpy.ma.ones(3))",
    )
    packages = set()
    sys.setprofile(lambda frame, event, _: event == "call" and packages.add(frame.f_globals.get("__name__", "")))
    try:
        kernel.state.before_cell(Cell("model, opt, schedule, image, frame, counts"), guarded=True)
    finally:
        sys.setprofile(None)

    assert "cudadoc.snapshot.pickler" in packages
    assert not [
        name for name in packages if name.startswith(("PIL", "pandas", "numpy.ma", "torch.optim", "torch.nn.mod"))
    ]
    kernel.state.close()


@pytest.mark.skipif(not forked.AVAILABLE, reason="hooks run only in a fork")
def test_stop_ends_the_writing_for_a_replay_and_leaves_no_file(tmp_path):
    kernel = Kernel(tmp_path).run("import time\nclass Slow:\n    def __getstate__(self): time.sleep(600)")
    saved, stop, slow = kernel.fail(), threading.Event(), kernel.value("Slow()")
    slow.thread = threading.Thread()
    threading.Timer(0.2, stop.set).start()

    with pytest.raises(Stopped):
        saved.archives(float("inf"), stop, {"extra": slow})

    assert not list(home.root().rglob("rest*"))


@pytest.mark.colab
def test_writing_for_a_replay_leaves_another_threads_warning_filter_alone(tmp_path):
    saved = Kernel(tmp_path).run("large = list(range(10**5))").fail("len(large)")
    thread = threading.Thread(target=saved.archives, args=(float("inf"), threading.Event(), {"extra": [1]}))
    filters, count = warnings.filters, 0

    thread.start()
    while thread.is_alive():
        warnings.filterwarnings("error", f"mine {(count := count + 1)}")
        thread.join(0.005)

    assert warnings.filters is filters
    assert [each[1] and each[1].pattern for each in filters[:count]] == [f"mine {n}" for n in range(count, 0, -1)]


def test_restored_weights_that_hold_nan_are_named(restarted):
    kernel = restarted(TRAINED, "model.bias.data[0] = float('nan')", "model.eval()")

    assert kernel.restore().splitlines()[-1].startswith("These weights already held NaN or inf: model.bias. Load")
    assert "NaN" not in kernel.restore()


@pytest.mark.parametrize(
    ("seconds", "age"),
    [
        (-5, "0 seconds"),
        (1.9, "1 second"),
        (119, "119 seconds"),
        (120, "2 minutes"),
        (7200, "2 hours"),
        (3 * 86400, "3 days"),
    ],
)
def test_a_states_age_is_told_in_the_largest_unit_that_fits_twice(monkeypatch, seconds, age):
    monkeypatch.setattr(restore, "time", SimpleNamespace(time=lambda: seconds))

    assert restore._moment({"time": 0, "cell": 4}) == f"from before the failing cell, In [4], which began {age} ago"
