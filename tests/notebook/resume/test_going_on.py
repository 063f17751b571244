"""What a resume shows, what it survives, and when it lets go."""

import textwrap

import pytest

from tests.notebook.resume.programs import EPOCHS, STEP, assert_resumes, set_up, stop

VALIDATION = """val_labels = torch.arange(90) % 3; val_labels[50] = 9
val_data = TensorDataset(torch.randn(90, 4), val_labels); val_loader = DataLoader(val_data, 9)
@torch.no_grad()
def validate():
    total = 0
    for x, y in val_loader:  # batches
        total += F.cross_entropy(model(x.cuda()), y.cuda()).item()
    return total"""
STREAM = f"""class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        for n in range(400):
            yield torch.randn(4), 9 if n == 150 or n > 250 else n % 3
for x, y in DataLoader(Stream(), 2):
    {STEP}
    history.append(1)"""
WORKERS = "len([each for each in __import__('multiprocessing').active_children()])"


@pytest.mark.colab
def test_it_leads_the_report_and_ends_with_an_account_and_a_tried_line(kernel):
    kernel.ok("%config CudaDoc.snapshot = True\n%config CudaDoc.replay_seconds = 600")
    cell = f"{EPOCHS}\n    history.append(validate())\nprint('the end')\nlen(history)"
    stop(kernel, set_up(), VALIDATION, cell)
    report = kernel.value("str(cudadoc.last_report())")
    assert "2 of 120 samples hold 7 (" in report
    assert report.index("%cudadoc resume") < report.index("To repair the data")
    result = kernel.ok("%cudadoc resume")
    assert result.text.startswith("the end\n")
    assert [each["text/plain"] for each in result.bundles if "text/html" not in each] == ["38"]
    assert "4 batches were skipped in the training loop over loader" in result.text
    assert "Samples 33 and 81 of data are bad." in result.text
    assert "Sample 50 of val_data is bad." in result.text
    assert "leaves out up to 9 samples in a pass" in result.text
    advice = kernel.report()["advice"][0]
    assert advice["trial"] == "passed" and advice["fix"].splitlines()[0] in result.text
    assert "can be resumed once" in kernel.ok("%cudadoc resume").text
    assert kernel.value("len(history)") == 38 and not kernel.value("[it for it in globals() if 'cudadoc_' in it]")


@pytest.mark.colab
@pytest.mark.parametrize("magic", ["%%time", "%%cudadebug"])
def test_a_cell_with_magics(kernel, magic):
    cell = EPOCHS.replace("history.append(epoch)", "history.append(epoch)\n    %who_ls")
    reference = "[history, model[0].weight.tolist()]"
    assert_resumes(kernel, set_up(), f"{magic}\n{cell}", state=reference)


def test_a_loop_in_a_file_until_the_file_is_edited(kernel):
    source = f"import torch.nn.functional as F\ndef fit(model, opt, loader):\n    for x, y in loader:\n        {STEP}\n"
    (kernel.folder / "training.py").write_text(source + "    return 'fitted'\n")
    assert stop(kernel, set_up(), "import training\nsaid = training.fit(model, opt, loader)")["state"] == "offered"
    assert kernel.value("[cudadoc.resume().resume.state, said]") == ["done", "fitted"]
    (kernel.folder / "training.py").write_text(source + "    return 'something else'\n")
    kernel.ok("import linecache; linecache.checkcache()")
    assert "is not the code that was running" in stop(kernel, set_up(), "training.fit(model, opt, loader)")["detail"]


def test_a_wrapper_whose_code_was_renamed_is_entered_again_at_each_stop(kernel):
    source = """def named(function):
    def wrapper():
        return function()
    wrapper.__code__ = wrapper.__code__.replace(co_name='renamed')
    return wrapper
"""
    (kernel.folder / "wrapping.py").write_text(source)
    fit = f"import wrapping\n@wrapping.named\ndef fit():\n{textwrap.indent(EPOCHS, '    ')}"
    assert_resumes(kernel, set_up(), fit, "fit()")


def test_looking_around_spoils_nothing(kernel):
    looks = [
        "x, y = next(iter(loader))",
        "for epoch in range(9): torch.rand(2)",
        "torch.set_grad_enabled(False)",
        "oops",
    ]
    assert_resumes(kernel, set_up("generator=torch.Generator().manual_seed(1), num_workers=1"), EPOCHS, between=looks)


def test_a_functions_globals_and_a_transforms_generator_are_put_back(kernel):
    loop = f"for x, y in loader:  # batches\n        {STEP}; seen += 1\n    history.append(seen)"
    noisy = """class Noisy(TensorDataset):
    def __getitem__(self, n):
        return inputs[n] + self.transforms[0]['noise'].random(), labels[n]
data = Noisy(inputs); data.transforms = [{'noise': random.Random(0)}]; loader = DataLoader(data, 6)"""
    cells = [set_up(), noisy, f"seen = 0\ndef fit():\n    global seen\n    {loop}", "fit()"]
    said = assert_resumes(
        kernel, *cells, between=["seen = -5; data[0]", "F = __import__('types').SimpleNamespace(**vars(F))"]
    ).text
    assert "its own `seen`" in said and "the new `F`" in said
    kernel.ok("import torch.nn.functional as F")


def test_a_label_just_past_the_last_class_ends_it_where_the_data_cannot_be_counted(kernel):
    assert stop(kernel, set_up(), STREAM.replace("9 if n == 150 or n > 250", "3 if n % 90 == 80"))["state"] == "offered"
    assert "label 3 keeps coming" in kernel.run("%cudadoc resume").text


def test_counted_samples_may_come_in_every_epoch_though_no_batch_names_them(kernel):
    cut = "inputs[rows.flip(0)], labels[rows.flip(0)]"
    loop = f"for rows in torch.randperm(120).split(10):  # batches\n        x, y = {cut}\n        {STEP}"
    assert_resumes(kernel, set_up(), f"for epoch in range(9):\n    {loop}")


def test_the_stopped_cell_may_be_overwritten_with_the_command(kernel):
    kernel.ok(set_up())
    assert kernel.run(EPOCHS, cell_id="same").error
    assert "ran to its end" in kernel.run("%cudadoc resume", cell_id="same").text


def test_each_fold_has_its_own_bad_samples(kernel):
    cell = f"for n in (0, 10):\n    for x, y in DataLoader(TensorDataset(*data[n:]), 5):  # batches\n        {STEP}"
    said = assert_resumes(kernel, set_up(), cell).text
    assert "Samples 33 and 81 " in said and "Samples 23 and 71 " in said


def test_it_stops_when_more_than_a_few_are_bad(kernel):
    assert stop(kernel, set_up(), STREAM)["state"] == "offered"
    result = kernel.run("%cudadoc resume")
    assert "StoppedCallError" in result.error
    assert "did not reach its end: more than a few batches are bad" in result.text
    assert "9 batches were skipped" in result.text and kernel.value("len(history)") == 124
    report = kernel.report()
    assert report["resume"]["state"] == "refused" and report["finding"]["site"]["code"] == STEP


@pytest.mark.colab
def test_an_interrupt_reaches_the_cells_own_handler_or_ends_it(kernel):
    interrupt = "if epoch: __import__('signal').raise_signal(2)"
    cell = EPOCHS.replace("history.append(epoch)", interrupt)
    stop(kernel, set_up(), cell)
    result = kernel.run("%cudadoc resume")
    assert result.error.startswith("KeyboardInterrupt") and "it was interrupted" in result.text
    assert "stopped_cell.py" not in result.tracebacks[0]
    indented = cell.replace("\n", "\n    ")
    stop(kernel, set_up(), f"try:\n    {indented}\nexcept KeyboardInterrupt:\n    history.append('saved')")
    kernel.ok("%cudadoc resume")
    assert kernel.value("history") == ["saved"]


@pytest.mark.parametrize("following", ["del model", "model = None", "loader = []\n" + EPOCHS, "model[0].weight[[99]]"])
def test_what_is_held_is_let_go(kernel, following):
    kernel.ok("gc.collect()")
    before = kernel.value(WORKERS)
    stop(kernel, set_up("num_workers=1"), EPOCHS)
    assert kernel.value(WORKERS) == before + 1
    kernel.run(following)
    assert kernel.value(WORKERS) == before
    assert (kernel.report()["resume"] or {}).get("state") != "offered"


def test_a_deleted_model_is_freed_within_that_cell(kernel):
    stop(kernel, set_up(), "def fit(model):\n    " + EPOCHS.replace("\n", "\n    "), "fit(model)")
    forget = "for name in ('last_traceback', 'last_value', 'last_exc'): setattr(sys, name, None)"
    kernel.ok(f"{forget}\nget_ipython().InteractiveTB.tb = None")
    kernel.ok("gone = weakref.ref(model)\ndel model, opt, schedule\ngc.collect()\nassert gone() is None")
