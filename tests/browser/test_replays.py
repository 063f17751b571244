"""What the page shows while replays and scans run, end and are stopped."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.lab import in_both_front_ends

pytestmark = [pytest.mark.browser, pytest.mark.kernel, pytest.mark.usefixtures("needs_gpu")]

SET_UP = """\
%load_ext cudadoc
%config CudaDoc.auto_replay = False
import os, time, torch
from torch import nn

class Masks(torch.utils.data.Dataset):
    def __len__(self):
        return 16
    def __getitem__(self, index):
        while os.path.exists("hold"):
            time.sleep(0.1)
        mask = torch.zeros(128, 128, dtype=torch.long)
        if index in (2, 5, 11):
            mask[70, 40:42] = 255
        if index == 2:
            mask[80:100, 40:50] = 255
        return torch.rand(3, 128, 128), mask

loader = torch.utils.data.DataLoader(Masks(), batch_size=8)
net = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Dropout(0.5)).cuda()"""
TRAIN = """\
for images, masks in loader:
    nn.functional.cross_entropy(net(images.cuda()), masks.cuda()).item()"""
TOKENS = """\
import tokenizers
tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"Hi": 0, "Ġthere": 1, "Ċ": 2, "Ġnew": 3}, []))
tokenizer.decoder = tokenizers.decoders.ByteLevel()
nn.Embedding(3, 2).cuda()(torch.tensor([sorted(tokenizer.get_vocab().values())]).cuda())"""
BUSY = 'print("another cell runs")\nwhile os.path.exists("hold"):\n    time.sleep(0.1)\nprint("to its end")'
RUNNING = "The replay on CPU is running"
REPRODUCED, SCANNED = "The replay on CPU reproduced the failure", "3 of 16 samples"


@in_both_front_ends
def test_replays_and_scans_of_large_masks(server, open_tab):
    pytest.importorskip("tokenizers")
    hold = server.folder / "hold"
    server.write("masks.ipynb", [SET_UP, TOKENS, TRAIN, "%config CudaDoc.protect = False", BUSY, "%cudadoc"])
    tab = open_tab("masks.ipynb")
    progress = tab.controls.locator(".cudadoc-progress")

    tab.run(0, 1)
    expect(tab.report.locator(".cudadoc-picture")).to_contain_text(re.compile(r"Hi.* there.*\\n.* new"))
    expect(tab.report).not_to_contain_text(re.compile("[ĠĊ]"))
    tab.command("notebook:clear-cell-output")

    # Protection has the whole tensor at once. The recorder keeps only the extremes of one so large.
    tab.run(2)
    expect(tab.report).to_contain_text("204 of 131,072 bad")
    every_bad_slice_can_be_reached(tab)
    tab.run(3, 2)
    expect(tab.report).to_contain_text("at least 1 of 131,072 bad")
    expect(tab.button("Replay on CPU")).to_be_visible()
    expect(tab.button("Next")).to_be_hidden()

    hold.touch()  # so that the replay cannot end before its first second
    tab.button("Replay on CPU").click()
    expect(progress).to_contain_text(re.compile(r"\([1-9]\d* s\)"))
    hold.unlink()
    expect(tab.report).to_contain_text(REPRODUCED)
    expect(tab.report).to_contain_text("204 of 131,072 bad")  # although dropout draws other numbers on the CPU
    expect(tab.report.locator(".cudadoc-picture img")).to_be_visible()
    tab.button("Previous").click()
    expect(tab.controls).to_contain_text("Bad value 12 of 12 (204 in all): 255 at [5, 70, 41]")
    expect(tab.controls.get_by_role("combobox")).to_be_visible()

    tab.button("Find all bad samples").click()
    expect(tab.report.locator(".cudadoc-scan")).to_contain_text(SCANNED)
    expect(tab.report).not_to_contain_text(re.compile("%cudadoc scan|Find all bad samples"))

    hold.touch()
    tab.button("Replay on CPU").dblclick()
    expect(tab.report).to_contain_text(RUNNING)
    expect(tab.report).not_to_contain_text(REPRODUCED)
    tab.start(4)
    expect(tab.page.locator(".jp-OutputArea-output", has_text="another cell runs")).to_be_visible()
    tab.button("Stop").click()
    expect(tab.report).to_contain_text(REPRODUCED)
    hold.unlink()
    expect(tab.page.locator(".jp-OutputArea-output", has_text="to its end")).to_be_visible()
    expect(tab.button("Stop")).to_be_hidden()
    nothing_is_left_running(server, open_tab, tab)


def every_bad_slice_can_be_reached(tab):
    tab.controls.get_by_role("combobox").select_option(index=1)
    expect(tab.controls).to_contain_text("Bad value 11 of 12 (204 in all): 255 at [5, 70, 40]")
    expect(tab.controls.locator(".cudadoc-explored")).to_contain_text("Around target[5, 70, 40]")
    tab.button("Previous").click()
    expect(tab.controls).to_contain_text(re.compile(r"Bad value 10 of 12 .* at \[2, "))
    tab.button("Next").click()
    expect(tab.controls).to_contain_text("Bad value 11 of 12")


def nothing_is_left_running(server, open_tab, tab):
    """The report is shown a second time during a scan, and the notebook is saved before that has ended."""
    (server.folder / "hold").touch()
    tab.button("Find all bad samples").click()
    expect(tab.report).to_contain_text("The scan is running")
    expect(tab.report).to_contain_text(SCANNED)
    tab.run(5)
    expect(tab.report).to_contain_text(["The scan is running"] * 2)
    tab.command("docmanager:save")
    tab.button("Stop").click()
    expect(tab.report.filter(has_text=SCANNED, has_not_text="is running")).to_have_count(2)

    tab = open_tab("masks.ipynb")
    tab.select(2)
    expect(tab.report.first).to_contain_text(SCANNED)
    expect(tab.report.filter(has_text=re.compile("is running|had not ended"))).to_have_count(0)
