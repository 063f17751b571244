"""Three kinds of training loop fail late, and each trains on in the same kernel. One goes on by the button."""

import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.browser, pytest.mark.kernel, pytest.mark.usefixtures("needs_gpu")]

SET_UP = """\
%load_ext cudadoc
%config CudaDoc.auto_replay = False
import copy, os, torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

os.environ.update(USE_HUB_KERNELS="NO", HF_HUB_OFFLINE="1")
torch.manual_seed(0)
kernel = os.getpid()

def spoil():
    rows = [{"x": torch.randn(4), "labels": n % 3, "text": f"<i>review {n}</i>"} for n in range(24)]
    rows[21]["labels"] = 7
    return rows

def progress(model, optimizer):
    "The steps that the optimizer remembers, and whether the weights are still those after its last step."
    steps = {int(state["step"]) for state in optimizer.state.values()}
    kept = all(torch.equal(now.cpu(), then) for now, then in zip(model.parameters(), stepped[-1], strict=True))
    return f"steps {steps}, weights kept {kept}, same kernel {kernel == os.getpid()}"

def adam(model):
    global stepped
    optimizer, stepped = torch.optim.Adam(model.parameters()), []
    weights = lambda: [weight.detach().cpu().clone() for weight in model.parameters()]
    optimizer.register_step_post_hook(lambda *_: stepped.append(weights()))
    return optimizer"""
BY_HAND = (
    "rows, model = spoil(), nn.Linear(4, 3).cuda()\noptimizer, loader = adam(model), DataLoader(rows, 4)",
    """\
for batch in loader:
    loss = F.cross_entropy(model(batch["x"].cuda()), batch["labels"].cuda())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()""",
)
TRAINER = (
    """\
from transformers import Trainer, TrainingArguments

class Net(nn.Linear):
    def forward(self, x, labels):
        return {"loss": F.cross_entropy(super().forward(x), labels)}

rows, model = spoil(), Net(4, 3).cuda()
optimizer = adam(model)
arguments = TrainingArguments(
    "out", per_device_train_batch_size=4, num_train_epochs=1, save_strategy="no", report_to=[], disable_tqdm=True
)
trainer = Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None))
trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(rows)""",
    "trainer.train();",
)
LIGHTNING = (
    """\
import lightning

class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)
    def training_step(self, batch):
        return F.cross_entropy(self.layer(batch["x"]), batch["labels"])
    def configure_optimizers(self):
        return optimizer

rows, model = spoil(), Lit()
optimizer, loader = adam(model), DataLoader(rows, 4)
trainer = lightning.Trainer(
    accelerator="gpu", devices=1, max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False
)""",
    "trainer.fit(model, loader)",
)
PROGRESS, REPAIR = "print(progress(model, optimizer))", 'rows[21]["labels"] = 0'
UNCHECKED = "F.ctc_loss(scores, torch.tensor([[1, 5]]).cuda(), torch.tensor([8]), torch.tensor([2]));"
STRAY = """\
%config CudaDoc.replay_seconds = 0  # the trial of the fix that follows a resume is tested elsewhere
labels = torch.arange(800) % 3
labels[333] = 7
loader = DataLoader(torch.utils.data.TensorDataset(torch.randn(800, 4), labels), 4)
model = nn.Linear(4, 3).cuda()
optimizer = adam(model)"""
EPOCHS = """\
for epoch in range(2):
    for x, y in loader:
        loss = F.cross_entropy(model(x.cuda()), y.cuda())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch} ended")"""


@pytest.mark.parametrize(
    "loops", [[BY_HAND], pytest.param([TRAINER, LIGHTNING], marks=pytest.mark.thorough)], ids=["by_hand", "libraries"]
)
def test_loops_fail_late_and_train_on(server, open_tab, loops):
    for package in ("transformers", "lightning") if TRAINER in loops else ():
        pytest.importorskip(package)
    warned = f"scores = torch.randn(8, 1, 5).log_softmax(2).cuda()\n{UNCHECKED}"
    server.write("protected.ipynb", [SET_UP, "", "", PROGRESS, REPAIR, warned])
    tab = open_tab("protected.ipynb")
    tab.run(0)
    for build, train in loops:
        tab.edit(1, build)
        tab.edit(2, train)
        assert "Error" not in tab.run(1)
        assert "StoppedCallError" in tab.run(2)
        expect(tab.report.locator(".cudadoc-headline")).to_contain_text("got label 7, but the model has 3 classes")
        expect(tab.report).to_contain_text("No restart is needed")
        expect(tab.report.locator(".cudadoc-origin")).to_contain_text("ample 21")
        expect(tab.report.locator("i")).to_have_count(0)
        expect(tab.report.locator(".cudadoc-sample")).to_contain_text("<i>review 21</i>")
        expect(tab.button("Replay on CPU")).to_be_visible()
        tab.expect_status("cudadoc: watching")
        tab.follow("In [")
        expect(tab.marked("fails")).to_contain_text("cross_entropy")
        assert "steps {5}, weights kept True, same kernel True" in tab.run(3)

        assert "Error" not in tab.run(4, 2)
        assert "steps {11}, weights kept True, same kernel True" in tab.run(3)
        expect(tab.report).to_have_count(0)
        expect(tab.marked("fails")).to_have_count(0)

    assert "Traceback" not in tab.run(5)
    expect(tab.report).to_contain_text("The call was not stopped")
    expect(tab.marked("warns")).to_have_text(UNCHECKED)
    expect(tab.marked("fails")).to_have_count(0)
    tab.expect_status("cudadoc: watching")
    tab.command("notebook:clear-cell-output")
    go_on_by_the_button(tab)


def go_on_by_the_button(tab):
    tab.edit(1, STRAY)
    tab.edit(2, EPOCHS)
    assert "StoppedCallError" in tab.run(1, 2)
    tab.button("Skip this batch and go on").dblclick()
    added = tab.page.locator(".jp-CodeCell", has=tab.page.locator(".cm-content", has_text="%cudadoc resume"))
    expect(added).to_contain_text("epoch 1 ended")
    expect(added).to_contain_text("333")
    expect(tab.button("Skip this batch and go on")).to_have_count(0)
    assert tab.sources()[2:5] == [EPOCHS, "%cudadoc resume", PROGRESS]
    tab.edit(4, f"{PROGRESS}\nprint(In.count(In[-2]), 'resume')")
    shown = tab.run(4)
    assert "steps {398}, weights kept True" in shown and "1 resume" in shown
