"""The advice's own lines pass their trials, and the report says what following them costs."""

import pytest

from tests.explain.advice.example import EXAMPLES, Example

pytestmark = pytest.mark.kernel

QUICK = ["one_based_in_a_data_frame", "strays_in_both_parts_of_an_unseeded_split"]
MENDED = [name for name, example in EXAMPLES.items() if example.outcome]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.thorough) for name in MENDED]
)
def test_a_right_fix_passes_its_trial(protected, name):
    first = EXAMPLES[name].fail(protected)
    assert {each["trial"] for each in first["advice"]} == {"not_run"} and first["rerun"]
    report = protected.report("replay")
    assert {each["trial"] for each in report["advice"] if each["purpose"] == "fix"} == {"passed"}, report["advice"]
    EXAMPLES[name].mend(protected, report)


LATE = """late: labels_one_based
labels = torch.cat([torch.arange(40) % 2 + 1, torch.arange(12) % 3 + 1])
{apart}model = nn.Linear(1, 3).to(device)
optimizer = torch.optim.Adam(model.parameters())
# %%
print(labels.unique())
# %%
for y in labels.split(4):
    F.cross_entropy(model(torch.ones(4, 1, device=device)), y.to(device)).backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("apart", "places", "note"),
    [
        ("", [0, 2], "builds `model` anew"),
        ("# %%\n", [0, 3], "`model` has already learnt from the wrongly coded values"),
    ],
)
def test_the_report_says_what_becomes_of_a_trained_model(protected, apart, places, note):
    example = Example(LATE.format(apart=apart))
    report = example.fail(protected)
    assert [count - example.first_count for count in report["rerun"]] == places
    assert [note in each for each in report["rerun_notes"]] == [True]


DEALT_ANEW = """dealt_anew: labels_one_based
labels = torch.arange(200) % 20 + 1
fit, held = torch.utils.data.random_split(TensorDataset(torch.arange(200.0)[:, None], labels), [150, 50])
fit.indices.sort(key=labels.__getitem__)
first, second = DataLoader(fit, 4), DataLoader(held, 4)
# %%
model = nn.Linear(1, 20).to(device)
optimizer = torch.optim.Adam(model.parameters())
# %%
for x, y in first:
    F.cross_entropy(model(x.to(device)), y.to(device)).backward()
    optimizer.step()
"""


def test_a_mistaught_model_starts_afresh_if_the_fix_deals_the_splits_anew(protected):
    example = Example(DEALT_ANEW)
    example.fail(protected)
    report = protected.report("replay")
    assert report["advice"][0]["trial"] == "passed"
    assert [count - example.first_count for count in report["rerun"]] == [0, 1, 2]
    assert ["builds `model` anew" in each for each in report["rerun_notes"]] == [True]


HALF_SHIFTED = """half_shifted: labels_one_based
first, second = torch.arange(60) % 3 + 1, torch.arange(30) % 3 + 1
right, wrong = TensorDataset(torch.ones(60, 3), first - 1), TensorDataset(torch.ones(30, 3), second)
{loaders}
# %%
for x, y in loader:
    F.cross_entropy(x.to(device), y.to(device))
# %% outcome
assert [int(y) for _, y in right + wrong] == [0, 1, 2] * 30
"""


@pytest.mark.thorough
def test_a_split_that_is_shifted_on_its_way_is_not_shifted_again(protected):
    example = Example(HALF_SHIFTED.format(loaders="other, loader = DataLoader(right, 15), DataLoader(wrong, 15)"))
    example.fail(protected)
    protected.ok("%cudadoc scan")
    example.mend(protected, protected.report("replay"))


def test_a_part_of_a_concatenation_that_counts_from_one_is_no_further_class(protected):
    example = Example(
        HALF_SHIFTED.format(loaders="loader = DataLoader(torch.utils.data.ConcatDataset([right, wrong]), 18)")
    )
    assert [each["cause"] for each in example.fail(protected)["advice"]] == example.causes


SPECTRA = """spectra: labels_one_based
torch.set_num_threads(2)
class Spectra(Dataset):
    def __len__(self):
        return 30
    def __getitem__(self, i):
        spectrum = torch.stft(torch.arange(1600.0).sin(), 64, window=torch.hann_window(64), return_complex=True)
        return spectrum.abs(), i % 3 + 1
loader = DataLoader(Spectra(), 15)
# %%
for x, y in loader:
    F.cross_entropy(x[:, :3, 0].to(device), y.to(device))
"""


def test_rounding_that_depends_on_the_number_of_threads_fails_no_fix(protected):
    Example(SPECTRA).fail(protected)
    advice = protected.report("replay")["advice"][0]
    protected.ok("torch.set_num_threads(1)")
    assert (advice["trial"], "numbered alike" in advice["trial_detail"]) == ("passed", True), advice


LARGER_LATER = """larger_later: too_few_outputs
head = nn.Linear(2, 4).to(device)
for count in (6, 9):
    labels = torch.tensor([n % count for n in range(48)], device=device)
    F.cross_entropy(head(torch.ones(48, 2, device=device)), labels)
"""


def test_a_line_that_only_puts_the_failure_off_is_withdrawn(protected):
    (before,) = Example(LARGER_LATER).fail(protected)["advice"]
    report = protected.report("replay")
    (after,) = report["advice"]
    assert "nn.Linear(2, 6)" in before["fix"]
    assert (after["cause"], after["trial"], after["fix"], report["rerun"]) == ("too_few_outputs", "failed", None, [])
