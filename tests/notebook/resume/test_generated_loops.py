"""Loops built from parts at random: each resume equals the reference, or is refused and changes nothing."""

import random
import textwrap

import pytest

from tests.notebook.resume.programs import STATE, expected, set_up, stop

LOADERS = ["", "generator=torch.Generator().manual_seed(1)", "num_workers=1", "num_workers=1, persistent_workers=True"]
BATCH_LOOPS = [
    "for x, y in loader:  # batches\n    STEP",
    "for n, (x, y) in enumerate(tqdm(loader), 1):  # batches\n    STEP\n    history.append(n)",
    "with tqdm(loader) as bar:\n    for x, y in bar:  # batches\n        STEP\n        bar.set_postfix(a=1)",
    "for (x, y), _ in zip(loader, itertools.count()):  # batches\n    STEP\nelse:\n    history.append('else')",
    "for x, y in (batch for batch in loader):  # batches\n    STEP",
    "batches = iter(loader)\nwhile batch := next(batches, None):  # batches\n    x, y = batch\n    STEP",
    "for n in range(0, 120, 6):  # batches\n    x, y = inputs[n : n + 6], labels[n : n + 6]\n    STEP",
    "n = 0\nwhile n < 40:  # batches\n    n += 1\n    rows = torch.randint(120, (3,))\n"
    "    x, y = inputs[rows], labels[rows]\n    STEP",
]
LOSS = "loss = F.cross_entropy(model(x.cuda() + DRAW), y.cuda())"
STEPS = [
    f"{LOSS}\nopt.zero_grad(); loss.backward(); opt.step(); schedule.step()\ntotal += loss.item()",
    f"with torch.autocast('cuda', enabled=False):\n    {LOSS}\nloss.backward(); opt.step(); opt.zero_grad()",
    f"{LOSS}\nloss.backward(); total += 1\nif total % 3 == 0:\n    opt.step(); opt.zero_grad()",
    f"if random.random() < 0.1:\n    continue\n{LOSS}\n_, best = loss.flatten().max(0); total += loss.item()",
]
DRAWS = ["0", "random.random()", "np.random.rand()", "rng.random()", "torch.rand(1, device='cuda')"]
AROUND = [
    "for _ in range(2):\n    history.append('epoch')\n    BODY\n    history.append(total)",
    "for phase in ['a', 'b']:\n    if phase == 'a':\n        history.append(0)\n    else:\n        BODY",
    "while len(history) < 500:\n    BODY\n    history.append(total)\n    break",
    "with torch.set_grad_enabled(True), contextlib.nullcontext():\n    BODY",
    "try:\n    BODY\nexcept KeyboardInterrupt:\n    pass\nelse:\n    history.append('calm')",
    "def run(total):\n    note = lambda: history.append(total)\n    BODY\n    note()\n    return total\n"
    "history.append(run(0) + 1)",
    "@torch.enable_grad()\ndef work(*, total=1):\n    BODY\n    return total\nif work() > 3:\n    history.append('>')",
    "class Base:\n    def end(self): return 'end'\nclass Fit(Base):\n    def __call__(self, total):\n"
    "        self.__own = 2\n        BODY\n        return [super().end(), [self.__own for _ in 'ab'], total]\n"
    "fit = Fit()\nhistory.append(fit(0))",
]
INEXACT = [
    "try:\n    BODY\nfinally:\n    history.append('finally')",
    "with open('log.txt', 'w') as log:\n    BODY\n    log.write('end')",
    "def twice(total):\n    BODY\n    return total\nhistory.append([len(history), twice(0)])",
]
LOOKS = ["model.eval(); x = torch.randn(5, 4); total = -1", "model(inputs.cuda()); rng.random(); random.random(); 1/0"]
QUICK = {16, *range(1, 8)}  # one of each batch loop


def inside(outer, marker, inner):
    indentation = outer[: outer.index(marker)].rpartition("\n")[2]
    return outer.replace(marker, textwrap.indent(inner, indentation).lstrip())


def generated(seed):
    """Returns the cells, and whether a part rules the resume out."""
    draw = random.Random(seed)
    code = inside(BATCH_LOOPS[seed % len(BATCH_LOOPS)], "STEP", draw.choice(STEPS).replace("DRAW", draw.choice(DRAWS)))
    inexact = draw.sample(INEXACT, draw.random() < 0.15)
    parts = draw.sample(AROUND, draw.randint(1, 3)) + inexact
    for outer in draw.sample(parts, len(parts)):
        code = inside(outer, "BODY", code)
    return [set_up(draw.choice(LOADERS)), f"total = 0\n{code}\nhistory.append([total, rng.random()])"], bool(inexact)


@pytest.mark.colab
@pytest.mark.parametrize("seed", [n if n in QUICK else pytest.param(n, marks=pytest.mark.thorough) for n in range(120)])
def test_a_resume_is_equal_or_refused(kernel, seed):
    cells, is_inexact = generated(seed)
    reference = expected(kernel, *cells)
    resume = stop(kernel, *cells)
    assert resume["state"] == ("refused" if is_inexact else "offered"), (resume, cells[-1])
    if is_inexact:
        before = kernel.value("[history, model[0].weight.tolist(), torch.get_rng_state().tolist()]")
        assert resume["detail"] in kernel.ok("%cudadoc resume").text
        assert kernel.value("[history, model[0].weight.tolist(), torch.get_rng_state().tolist()]") == before
    else:
        kernel.run(LOOKS[seed % len(LOOKS)])
        kernel.ok("%cudadoc resume")
        assert kernel.value(STATE) == reference, cells[-1]
