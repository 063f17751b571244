"""The transformers Trainer and fastai go on within their own loops."""

import pytest

from tests.notebook.resume.programs import assert_resumes, set_up, stop

TRAINER = """import shutil, transformers
shutil.rmtree('out', ignore_errors=True); transformers.set_seed(0)
rows = [{{'input_ids': [1, 2 + n % 7, 3], 'labels': 5 if n in (17, 61) else n % 2}} for n in range(96)]
held_out = [{{'input_ids': [1, 4, 3], 'labels': 5 if n == 30 else n % 2}} for n in range(40)]
sizes = dict(vocab_size=10, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
class Skipping(transformers.Trainer):
    def training_step(self, *args):
        try:
            return super().training_step(*args)
        except cudadoc.StoppedCallError:
            return torch.zeros((), device='cuda')
    def prediction_step(self, *args, **kwargs):
        try:
            return super().prediction_step(*args, **kwargs)
        except cudadoc.StoppedCallError:
            return None, None, None
class BuiltOnIt(transformers.Trainer):
    def train(self):
        return [super().train(), 'mine']
    def training_step(self, *args):
        return super().training_step(*args)
arguments = transformers.TrainingArguments(
    'out', num_train_epochs=2, per_device_train_batch_size=6, report_to=[], eval_strategy='epoch', save_steps=16,
    {options}
)
trainer = {kind}(model, arguments, train_dataset=rows, eval_dataset=held_out)"""
TRAINED = """[[each.tolist() for each in model.state_dict().values()], trainer.state.global_step,
    trainer.lr_scheduler.last_epoch, [each['eval_loss'] for each in trainer.state.log_history if 'eval_loss' in each],
    sorted(__import__('os').listdir('out')), torch.rand(1, device='cuda').item()]"""
FASTAI = """import fastai.callback.schedule
from fastai.basics import DataLoaders, Learner, TfmdDL, accuracy, set_seed
set_seed(0)
rows = [(torch.randn(4), torch.tensor(7 if n in (33, 81) else n % 3)) for n in range(120)]
dls = DataLoaders(TfmdDL(rows, 6, shuffle=True, num_workers=0), TfmdDL(rows[:30], 6, num_workers=0), device='cuda')
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 3))
class Skipping(Learner):
    def one_batch(self, *args):
        with contextlib.suppress(cudadoc.StoppedCallError):
            super().one_batch(*args)
learn = {kind}(dls, model, loss_func=F.cross_entropy, metrics=accuracy)"""


@pytest.fixture
def kernel(kernel):
    """accelerate keeps the precision of its first use, unless it is reset."""
    pytest.importorskip("transformers")
    kernel.ok("import accelerate; accelerate.state.AcceleratorState._reset_state(True)")
    return kernel


@pytest.mark.colab
@pytest.mark.parametrize(
    "options",
    ["gradient_accumulation_steps=4", pytest.param("dataloader_num_workers=1", marks=pytest.mark.thorough)],
)
def test_the_trainer_equals_one_that_skips_by_itself(kernel, options):
    kernel.ok(TRAINER.format(kind="Skipping", options=options), "trainer.train()")
    reference = kernel.value(TRAINED)
    assert (
        stop(kernel, TRAINER.format(kind="BuiltOnIt", options=options), "result = trainer.train()")["state"]
        == "offered"
    )
    kernel.ok("model.eval(); next(iter(trainer.get_train_dataloader())).keys()")
    said = kernel.ok("%cudadoc resume").text
    assert kernel.value(TRAINED) == reference and kernel.value("result[1]") == "mine"
    assert "17 and 61 of rows" in said and "30 of held_out" in said and "leaves out up to 8 samples" in said


def test_the_trainer_in_float16_has_no_update_at_a_skipped_step(kernel):
    stop(kernel, TRAINER.format(kind="transformers.Trainer", options="fp16=True"), "trainer.train()")
    kernel.ok("%cudadoc resume")
    assert kernel.value(
        "[trainer.state.global_step, all(it.isfinite().all().item() for it in model.parameters())]"
    ) == [32, True]
    assert kernel.value("int(next(iter(trainer.optimizer.state.values()))['step'])") <= 32 - 3


def test_an_evaluation_in_between_does_not_count_towards_early_stopping(kernel):
    trainer = TRAINER.format(kind="transformers.Trainer", options="metric_for_best_model='loss'")
    patient = "trainer.add_callback(transformers.EarlyStoppingCallback(1, 9.0))"
    stop(kernel, trainer, "held_out[30]['labels'] = 0", patient, "trainer.train()")
    kernel.ok("trainer.state.best_metric = 0; trainer.evaluate()", "%cudadoc resume")
    assert kernel.value("[trainer.state.global_step, str(trainer.state.log_history).count('eval_loss')]") == [32, 2]


def test_a_pass_over_accelerates_loader_in_between_changes_nothing(kernel):
    prepare = """accelerator = __import__('accelerate').Accelerator(gradient_accumulation_steps=3)
net, stepper, batches = accelerator.prepare(model, opt, loader)"""
    loop = """for x, y in batches:  # batches
    with accelerator.accumulate(net):
        accelerator.backward(F.cross_entropy(net(x), y)); stepper.step(); stepper.zero_grad()"""
    assert_resumes(kernel, set_up(), prepare, loop, between=["len(list(batches))"])


def test_predictions_with_a_gap_are_refused(kernel):
    resume = stop(kernel, TRAINER.format(kind="transformers.Trainer", options=""), "trainer.predict(held_out)")
    assert resume["state"] == "refused" and "line up" in resume["detail"]


def test_fastai_equals_a_learner_that_skips_by_itself(kernel):
    pytest.importorskip("fastai")
    state = "[[each.tolist() for each in model.parameters()], [list(map(float, it)) for it in learn.recorder.values]]"
    kernel.ok(FASTAI.format(kind="Skipping"), "learn.fit_one_cycle(2)")
    reference = kernel.value(state)
    assert stop(kernel, FASTAI.format(kind="Learner"), "learn.fit_one_cycle(2)")["state"] == "offered"
    assert "33 and 81" in kernel.ok("%cudadoc resume").text
    assert kernel.value(state) == reference
    stop(kernel, FASTAI.format(kind="Learner"), "learn.fit_one_cycle(2)")
    kernel.ok("learn.validate()")
    assert kernel.report()["resume"]["state"] == "refused"
