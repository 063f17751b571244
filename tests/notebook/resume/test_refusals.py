"""A resume that would not be exact, or would hide a class, is refused with its reason, and changes nothing."""

import pytest

from tests.notebook.resume.programs import EPOCHS, STEP, assert_resumes, set_up, stop

LOSS = "F.cross_entropy(model(x.cuda()), y.cuda())"
TWO_PARTS = f"""for x, y in loader:  # batches
    FIRST
    model(x.cuda()).square().mean().backward()
    {LOSS}.backward()
    opt.step(); LAST"""
TIME_STEPS = f"""for n in range(0, 120, 6):  # batches
    x, y, loss = inputs[n : n + 6], labels[n : n + 6], 0
    for t in range(2):
        loss += {LOSS}
    opt.zero_grad(); loss.backward(); opt.step()"""
VALIDATION_FIRST = f"""for epoch in range(2):
    for n in range(0, 120, 6):  # batches
        x, y = inputs[n : n + 6], labels[n : n + 6]
        history.append({LOSS}.item())
    for x, y in zip(inputs[:12].split(6), labels[:12].split(6)):
        {STEP}"""
INEXACT = {
    "widespread": f"labels[::3] = 3\n{EPOCHS}",
    "would be lost with their good samples": f"for x, y in DataLoader(data, 40):\n    {STEP}",
    "each batch is all of the data": f"for epoch in range(9):\n    x, y = inputs, labels\n    {STEP}",
    "has already added to the gradients": TWO_PARTS.replace("FIRST", "").replace("LAST", "opt.zero_grad()"),
    "sets `n` only after": f"n = 0\nwhile n < 120:\n    x, y = data[n : n + 6]\n    {STEP}\n    n += 6",
    "sets `x` only after": f"x, y = data[:6]\nfor n in range(6, 120, 6):\n    {STEP}\n    x, y = data[n : n + 6]",
    "or of one within it": TIME_STEPS.replace("opt.zero_grad(); loss.backward(); opt.step()", "history += [loss]"),
    "running statistics": "labels[:] = 0; inputs[70] = torch.nan\nfor x, y in loader:\n"
    "    F.binary_cross_entropy(model(x.cuda()).sigmoid(), torch.zeros(6, 3).cuda()).backward()",
    "comprehension": f"for epoch in range(2):\n    history.append([{LOSS} for x, y in loader])",
    "generator": f"def losses():\n    for x, y in loader:\n        yield {LOSS}\nfor loss in losses():\n    pass",
    "by a plain call": f"def fit(_):\n    for x, y in loader:\n        {STEP}\nhistory += list(map(fit, 'ab'))",
    "into another error": f"try:\n    x, y = data[:]; {STEP}\nexcept RuntimeError:\n    raise KeyError",
    "its `except`": f"try:\n    for x, y in loader:\n        {STEP}\nexcept Exception:\n    history += [1]\n    raise",
}
CHANGES = {
    "`opt` has been replaced": "opt = torch.optim.Adam(model.parameters())",
    "`loader` has been replaced": "loader = DataLoader(data, 6)",
    "`model` has been replaced": "model = nn.Linear(4, 8).cuda()",
    "weights have been changed": "model[3] = nn.Linear(8, 8).cuda()",
    "weights have been changed, moved": "model(inputs.cuda()).sum().backward(); opt.step()",
    "moved, frozen": "model[0].requires_grad_(False)",
    "`history` has been deleted": "del history",
    "drawn from the loader's running epoch": "next(iter(loader))",
    "workers have ended": "for each in loader._iterator._workers: __import__('os').kill(each.pid, 2); each.join()",
}
UNTOUCHED = "[[each.tolist() for each in model.state_dict().values()], torch.get_rng_state().tolist()]"
REPEATS = ("sets `x` only after", "`loader` has been replaced", "weights have been changed", "moved, frozen")


def cases(reasons):
    return [pytest.param(reason, marks=[pytest.mark.thorough] * (reason in REPEATS)) for reason in reasons]


def assert_refuses(kernel, reason):
    before = kernel.value(UNTOUCHED)
    said = kernel.ok("%cudadoc resume").text
    assert "cannot be resumed" in said and reason in said
    assert "After a fix, run" in said or "Then run" in said
    assert kernel.value(UNTOUCHED) == before
    assert "%cudadoc resume" not in kernel.value("str(cudadoc.last_report())")


@pytest.mark.parametrize("reason", cases(INEXACT))
def test_a_cell_that_cannot_go_on(kernel, reason):
    stop(kernel, set_up(), INEXACT[reason])
    assert_refuses(kernel, reason)


@pytest.mark.parametrize("reason", cases(CHANGES))
def test_a_change_since_the_stop(kernel, reason):
    options = "num_workers=1, persistent_workers=True" if "loader'" in reason or "workers" in reason else ""
    assert stop(kernel, set_up(options), EPOCHS)["state"] == "offered"
    assert not kernel.ok(CHANGES[reason]).reports
    assert_refuses(kernel, reason)


def test_gradients_that_the_next_pass_clears_are_no_obstacle(kernel):
    assert_resumes(kernel, set_up(), TWO_PARTS.replace("FIRST", "opt.zero_grad()").replace("LAST", ""))


@pytest.mark.parametrize("cell", [TIME_STEPS, VALIDATION_FIRST])
def test_without_a_loader_the_loop_that_is_skipped_is_the_one_over_batches(kernel, cell):
    assert_resumes(kernel, set_up(), cell)


def test_the_offer_is_back_once_the_old_optimizer_is(kernel):
    assert_resumes(kernel, set_up(), EPOCHS, between=["old, opt = opt, None", "opt = old"])


def test_with_no_loop_there_is_nothing_to_resume(kernel):
    assert stop(kernel, set_up(), f"x, y = data[:]\n{LOSS}") is None
    assert "nothing to resume" in kernel.ok("%cudadoc resume").text
