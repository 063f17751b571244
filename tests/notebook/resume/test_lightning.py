"""A resumed Lightning run ends as the same run does when its steps catch the stop and return None."""

import pytest

from tests.kernel import LOAD_PROTECTED

PROGRAM = """
import multiprocessing, pathlib, shutil, signal, torch, torchmetrics, torch.nn.functional as F
import lightning.pytorch as L
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))
        self.mean = torchmetrics.MeanMetric()
    def loss(self, name, batch):
        try:
            loss = F.cross_entropy(self.net(batch[0]), batch[1])
        except RuntimeError:
            if catches:
                return None
            raise
        self.mean(loss.detach())
        self.log(name, loss, on_epoch=True, prog_bar=True)
        self.log(f'{name}_mean', self.mean, on_step=False, on_epoch=True)
        seen.append([name, self.global_step, self.training, torch.is_inference_mode_enabled(), loss.item()])
        return loss
    def training_step(self, batch):
        return self.loss('train', batch)
    def validation_step(self, batch, number, dataloader_idx=0):
        torch.rand(1)
        return self.loss('val', batch)
    def test_step(self, batch):
        return self.loss('test', batch)
    def predict_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])
    def configure_optimizers(self):
        optimizer = torch.optim.NAdam(self.parameters(), 0.01)
        return [optimizer], [{'scheduler': torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99), 'interval': 'step'}]

class Manual(Task):
    automatic_optimization = False
    def training_step(self, batch):
        self.optimizers().zero_grad()
        if (loss := self.loss('train', batch)) is not None:
            self.manual_backward(loss); self.optimizers().step(); self.lr_schedulers().step()

class OwnStep(Task):
    def optimizer_step(self, epoch, number, optimizer, closure):
        seen.append('before'); optimizer.step(closure=closure); seen.append('after')

class Stream(IterableDataset):
    def __init__(self, data): self.data = data
    def __iter__(self): return (self.data[n] for n in range(len(self.data)))

def data(size, bad):
    labels = torch.arange(size) % 3; labels[bad] = 7
    return TensorDataset(torch.randn(size, 4), labels)

def start(kind=Task, bad=(150,), bad_val=(), loading={}, **options):
    global model, trainer, train, val, seen
    torch.manual_seed(0); shutil.rmtree('out', ignore_errors=True)
    model, seen = kind(), []
    train = DataLoader(data(160, list(bad)), 4, **{'shuffle': True} | loading)
    val = DataLoader(data(120, list(bad_val)), 8, **loading)
    defaults = dict(max_epochs=2, logger=L.loggers.CSVLogger('out'), log_every_n_steps=7, enable_model_summary=False)
    trainer = L.Trainer(accelerator='gpu', devices=1, default_root_dir='out', **defaults | options)

def plain(value):
    if isinstance(value, dict):
        return {str(key): plain(each) for key, each in value.items()}
    return [value.tolist(), str(value.device)] if torch.is_tensor(value) else repr(value)

def outcome():
    files = sorted(each for each in pathlib.Path('out').rglob('*') if each.is_file())
    parts = [model, *trainer.optimizers, *trainer.callbacks, trainer.fit_loop, trainer.precision_plugin]
    return [
        seen, result, [plain(each.state_dict()) for each in parts], plain(trainer.callback_metrics),
        repr(trainer.state), {str(each): each.suffix == '.csv' and each.read_text() for each in files},
        torch.rand(1).item(), torch.rand(1, device='cuda').item(), repr(signal.getsignal(signal.SIGTERM)),
    ]
"""
NO_TRIALS = "%config CudaDoc.replay_seconds = 0"
FIT = "trainer.fit(model, train, val)\nresult = 'done'"
WATCHERS = "[L.callbacks.EarlyStopping('val', 9, 2), L.callbacks.ModelCheckpoint(monitor='val', save_top_k=2)]"
LOOK = "model.cuda().net(next(iter(train))[0].cuda()); model.eval().cpu()"
IN_A_FUNCTION = """def experiment():
    trainer.fit(model, train)
    scores = trainer.validate(model, [val, val])
    return scores + trainer.test(model, val)
result = experiment()"""


@pytest.fixture(scope="module")
def kernel(living_kernel):
    living_kernel.ok(LOAD_PROTECTED, NO_TRIALS, PROGRAM)
    return living_kernel


def stop(kernel, start, cell=FIT):
    """Runs the cell up to its stop, and returns what the report says of a resume."""
    kernel.ok(f"catches, result = False, None\n{start}")
    assert kernel.run(cell).error.startswith("StoppedCallError")
    return status(kernel)


def status(kernel):
    return kernel.value("__import__('cudadoc').last_report().to_dict()['resume']")


def resumes_exactly(kernel, start, cell=FIT, looks=()):
    kernel.ok(f"catches = True\n{start}", cell)
    expected = kernel.value("outcome()")
    if "scan" in (stop(kernel, start, cell)["detail"] or ""):
        kernel.ok("%config CudaDoc.replay_seconds = 600", "%cudadoc scan", NO_TRIALS)
    assert kernel.value("[model.device.type, trainer.interrupted]") == ["cpu", True]
    kernel.ok(*looks, "%cudadoc resume")
    assert status(kernel)["state"] == "done", status(kernel)
    assert kernel.value("outcome()") == expected
    return status(kernel)["skipped"]


@pytest.mark.colab
@pytest.mark.thorough_on_colab
def test_fit_goes_on_at_the_exact_step(kernel):
    start = f"start(bad=[31, 150], bad_val=[70], max_epochs=9, accumulate_grad_batches=2, callbacks={WATCHERS})"
    training, validation = resumes_exactly(kernel, start, looks=[LOOK])

    assert (training["trains"], training["bad_samples"], training["batches"]) == (True, [31, 150], 6)
    assert (validation["trains"], validation["bad_samples"], validation["batches"]) == (False, [70], 3)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "start",
    [
        "start(loading=dict(num_workers=2), callbacks=L.callbacks.TQDMProgressBar(), profiler='simple')",
        "start(bad_val=[70], loading=dict(num_workers=1, persistent_workers=True), val_check_interval=0.3)",
        "start(bad=[31, 150], precision='16-mixed', accumulate_grad_batches=2, gradient_clip_val=0.5)",
        "start(bad=[159], bad_val=[119], loading=dict(shuffle=False), inference_mode=False, detect_anomaly=True)",
        "start(bad=[], bad_val=[1, 9])",
        "start(Manual)",
        "start(OwnStep, accumulate_grad_batches=2, bad=[31, 150])",
        "start(); train = DataLoader(Stream(train.dataset), 4)",
    ],
)
def test_other_ways_to_fit(kernel, start):
    assert resumes_exactly(kernel, start)


@pytest.mark.thorough
def test_validate_and_test_go_on_too(kernel):
    assert len(resumes_exactly(kernel, "start(bad_val=[70])", IN_A_FUNCTION)) == 3


@pytest.mark.thorough
def test_a_fit_that_began_at_a_checkpoint(kernel):
    first = (
        "start(bad=[], max_epochs=-1, max_steps=30); trainer.fit(model, train); trainer.save_checkpoint('first.ckpt')"
    )
    kernel.ok(first)
    start = "start(bad=[1], loading=dict(shuffle=False))"
    resumes_exactly(kernel, start, FIT.replace("val)", "val, ckpt_path='first.ckpt')"))


@pytest.mark.thorough
def test_the_package_by_its_other_name(kernel):
    try:
        kernel.ok(PROGRAM.replace("lightning.pytorch", "pytorch_lightning"))
        assert resumes_exactly(kernel, "start(bad_val=[1])")
    finally:
        kernel.ok(PROGRAM)


@pytest.mark.thorough
def test_the_wait_does_not_count_towards_max_time(kernel):
    stop(kernel, "timer = L.callbacks.Timer('01:00:00:00'); start(loading=dict(shuffle=False), callbacks=timer)")
    kernel.ok("import time; time.sleep(0.5)", "%cudadoc resume")
    assert kernel.value("timer.end_time() - timer.start_time() - timer.time_elapsed()") >= 0.5


@pytest.mark.thorough
def test_an_interrupt_ends_it_as_lightning_would(kernel):
    stop(kernel, "start(loading=dict(shuffle=False))")
    kernel.ok("model.on_train_epoch_end = lambda: signal.raise_signal(signal.SIGINT)")
    assert kernel.run("%cudadoc resume").error.startswith("SystemExit")
    assert status(kernel)["detail"] == "it was interrupted"
    assert kernel.value("[model.device.type, signal.getsignal(signal.SIGINT) is signal.SIG_IGN]") == ["cpu", False]


TOGGLES = """class Toggles(Manual):
    def training_step(self, batch):
        self.toggle_optimizer(self.optimizers()); super().training_step(batch)
        self.untoggle_optimizer(self.optimizers())
start(Toggles)"""
TWO_LOSSES = """class TwoLosses(Manual):
    def training_step(self, batch):
        self.manual_backward(self.net(batch[0]).sum())
        self.manual_backward(self.loss('train', batch))
        self.optimizers().step(); self.optimizers().zero_grad()
start(TwoLosses)"""
IN_A_HOOK = """class Encodes(Task):
    def on_train_batch_start(self, batch, number): F.one_hot(batch[1], 3)
start(Encodes)"""


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("start", "cell", "reason"),
    [
        ("start()", "for _ in range(2): trainer.predict(model, train)", "only in the training, validation or test"),
        (IN_A_HOOK, FIT, "only in the training, validation or test"),
        ("start(callbacks=L.callbacks.OnExceptionCheckpoint('out'))", FIT, "`OnExceptionCheckpoint.on_exception`"),
        (TOGGLES, FIT, "toggle_optimizer"),
        (TWO_LOSSES, FIT, "already added to the gradients"),
    ],
    ids=["predict", "hook", "on_exception", "toggled", "half_gradients"],
)
def test_what_cannot_be_exact_is_refused(kernel, start, cell, reason):
    found = stop(kernel, start, cell)
    assert found["state"] == "refused" and reason in found["detail"]


@pytest.mark.thorough
@pytest.mark.parametrize("trainer", ["trainer", "L.Trainer(logger=False)"])
def test_another_run_of_the_model_rules_it_out(kernel, trainer):
    assert stop(kernel, "start(loading=dict(shuffle=False))")["state"] == "offered"
    kernel.ok(f"{trainer}.validate(model, val)")
    assert "has run the model again" in status(kernel)["detail"]


@pytest.mark.thorough
def test_persistent_workers_end_with_the_offer(kernel):
    workers = "len(multiprocessing.active_children())"
    start = "start(loading=dict(shuffle=False, num_workers=1, persistent_workers=True))"
    kernel.ok(f"catches = True\n{start}", FIT)
    before = kernel.value(workers)
    assert stop(kernel, start)["state"] == "offered" and kernel.value(workers) == before + 2
    kernel.ok("del model")
    assert kernel.value(workers) == before
