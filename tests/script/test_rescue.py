"""`cudadoc run --protect` and `watch(protect=True)`: the stop, and what `rescued.pt` holds."""

import collections
import io
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cudadoc.script import rescue

TRAIN = """
    import sys, numpy as np, torch, torch.nn.functional as F
    from torch import nn
    from torch.optim import lr_scheduler
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Embedding(5, 3000), nn.BatchNorm1d(3000), nn.Linear(3000, 2))
        def forward(self, ids):
            for layer in self.body:
                ids = layer(ids)
            return ids
    class Warmup:
        def __init__(self):
            self.steps, self.shape = np.int64(4), lambda x: x
        def __call__(self, step):
            return np.float64(min(1, step / self.steps))
    class Trainer:
        def __init__(self, model):
            self.model = nn.DataParallel(model)
            self.optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
            warm, cut = lr_scheduler.LambdaLR(self.optimizer, Warmup()), lr_scheduler.MultiStepLR(self.optimizer, [2])
            self.schedules = [warm, cut]
        def fit(self):
            scaler, criterion = torch.amp.GradScaler(enabled=False), nn.CrossEntropyLoss()
            for step in range(6):
                ids = torch.tensor([0, step]).cuda()
                self.optimizer.zero_grad()
                criterion(self.model(ids), ids % 2).backward()
                self.optimizer.step()
                [schedule.step() for schedule in self.schedules]
    model = torch.compile(nn.Linear(1, 1), backend="eager")
    def main():
        model = Net().cuda()
        try:
            Trainer(model).fit()
        except RuntimeError:
            print(model.body[2].weight.sum().item())
            raise
"""


@pytest.mark.colab
def test_a_stopped_script_leaves_all_its_state(project, needs_gpu):
    project.write("out/rescued.pt", "an earlier run's")
    script = project.write("train.py", TRAIN, "try: main()\nexcept RuntimeError: sys.exit(3)")
    result = project.cudadoc("run", "--protect", "--report-dir", "out", script)
    assert result.returncode == 3, result.stderr
    assert (project.folder / "out/rescued.pt").read_text() == "an earlier run's"
    [path] = project.folder.glob("out/cudadoc-*-rescued.pt")
    saved = torch.load(path)
    holders = {"self.optimizer", "self.schedules[0]", "self.schedules[1]"}
    assert saved.keys() == {"model", "__main__.model", "scaler", *holders}
    assert saved["model"]["body.2.weight"].sum().item() == pytest.approx(float(result.stdout), abs=1e-3)
    assert list(saved["__main__.model"]) == ["weight", "bias"]
    assert saved["self.optimizer"]["state"][0]["momentum_buffer"].device.type == "cpu"
    assert saved["self.schedules[0]"]["lr_lambdas"] == [{"steps": 4}]
    assert saved["self.schedules[1]"]["milestones"] == collections.Counter([2])
    assert f"in {path} (" in result.stderr and "after 5 steps of `self.optimizer`" in result.stderr
    assert "self.schedules[0]['lr_lambdas'][0]['shape']" in result.stderr
    assert project.reports("out")[0]["finding"]["evidence"] == "protected"


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the size of files")
def test_watch_blocks_and_a_full_disk(project, needs_gpu):
    blocks = """
        import contextlib, cudadoc, resource
        with cudadoc.watch(protect=True, report_dir="caught"), contextlib.suppress(cudadoc.StoppedCallError):
            main()
        with contextlib.suppress(cudadoc.StoppedCallError), cudadoc.watch(report_dir="outer"):
            cudadoc.watch(protect=True, report_dir="inner")(main)()
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        with cudadoc.watch(protect=True, report_dir="full"):
            main()
    """
    result = project.python(project.write("train.py", TRAIN, blocks))
    assert (result.returncode, len(result.stdout.split())) == (1, 3), result.stderr
    files = list(project.folder.parent.rglob("*rescued*"))
    assert files == [project.folder / "inner/rescued.pt"] and "model" in torch.load(files[0])
    caught, outer, full = (" ".join(project.reports(name)[0]["notes"]) for name in ("caught", "outer", "full"))
    assert "went on after 1 stop," in caught
    assert str(files[0]) in outer
    assert f"could not be saved in {project.folder / 'full'}: File too large" in full and "Rescued" not in full


@pytest.mark.thorough
def test_a_handler_that_exits_with_success_loses_nothing_that_was_trained(project, needs_gpu):
    pytest.importorskip("lightning")
    script = """
        import sys, lightning, torch
        head = torch.ones(1, device="cuda", requires_grad=True)
        class Net(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.table = torch.nn.Embedding(3, 2)
            def training_step(self, ids):
                return (self.table(ids).abs() * head).sum()
            def configure_optimizers(self):
                optimizer = torch.optim.Adam([*self.parameters(), head], fused=True)
                return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]
        net, scaler = Net(), torch.amp.GradScaler()
        try:
            lightning.Trainer(logger=False).fit(net, torch.utils.data.DataLoader(range(5)))
        except RuntimeError:
            sys.exit()
    """
    result = project.cudadoc("run", "--protect", "--report-dir", "out", project.write("train.py", script))
    assert result.returncode == 0 and "after 3 steps" in result.stderr and "GradScaler skipped" in result.stderr
    saved = torch.load(project.folder / "out/rescued.pt")
    assert saved.pop("head") < 1 and saved.pop("scaler") and list(saved.pop("net")) == ["table.weight"]
    assert sorted("step_size" in state for state in saved.values()) == [False, True]


def test_one_of_several_ranks_only_records(project, needs_gpu):
    script = "import torch\ntorch.zeros(3).cuda()[torch.tensor([3]).cuda()].item()"
    result = project.cudadoc("run", "--protect", project.write("train.py", script), RANK=0, WORLD_SIZE=2)
    [report] = project.reports()
    assert (result.returncode, report["finding"]["evidence"]) == (1, "recorded")
    assert result.stderr.startswith("cudadoc: With several ranks") and "With several ranks" in report["notes"][0]


LEAVES = st.sampled_from(
    [
        *(None, True, 2**70, 0.5, 1j, "a", b"", range(2), print, object(), torch.float16, torch.Size([2])),
        *(np.float32(1), np.bool_(True), np.arange(2), np.dtype("f"), np.array([print]), torch.device("cpu")),
        *(torch.nn.Parameter(torch.ones(1)), torch.ones(1, device="meta"), torch.eye(2).to_sparse()),
    ]
)
KEYS = st.sampled_from(["a", 1, np.int64(2), (1, "b"), print])
MAPPINGS = [dict, collections.OrderedDict, lambda items: collections.defaultdict(list, items)]


def containers(parts):
    sequences = [st.lists(parts, max_size=3).map(kind) for kind in (list, tuple, collections.deque)]
    mappings = [st.dictionaries(KEYS, parts, max_size=3).map(kind) for kind in MAPPINGS]
    return st.one_of(*sequences, *mappings, st.sets(KEYS), st.lists(KEYS).map(collections.Counter))


@pytest.mark.filterwarnings("ignore:Validating sparse")
@given(st.recursive(LEAVES, containers, max_leaves=12))
def test_any_state_opens_with_the_defaults(value):
    left_out, file = [], io.BytesIO()
    torch.save(rescue._loadable({"value": value, "kept": 1}, "state", left_out), file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert loaded["kept"] == 1 and ("value" in loaded) != ("state['value']" in left_out)
