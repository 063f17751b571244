import json
import os
import time

import pytest

from cudadoc.cli import main
from cudadoc.report import Error, Finding, Report, Site, Valid
from cudadoc.script import store
from cudadoc.script.store import Process


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDADOC_HOME", str(tmp_path / "home"))
    return tmp_path / "out"


def save(folder, rank, outcome, label=None, started=100, ended=200, message="it broke", host="node-a", job="job"):
    site = Site("loss = criterion(out, y)", 12, file="train.py")
    finding = label and Finding("aten::nll", "nll_loss", "recorded", site, 5, 1, [label], valid=Valid("label", 0, 4))
    report = Report(Error("RuntimeError", message), finding, time=ended, context="ended")
    process = Process(os.urandom(10).hex(), job, 1, host, started, "train.py", str(folder), rank, 8, "cuda:1")
    store.publish(process, report, outcome, quiet=True)


def show(capsys, *arguments):
    status = main(["show", *map(str, arguments)])
    return status, *capsys.readouterr()


def test_the_culprit_is_set_apart_though_its_peers_reported_first(folder, capsys):
    for rank in (0, 1, 2, 4):
        save(folder, rank, store.PEER, ended=190, host=f"node-{rank // 4}")
    save(folder, 3, store.GPU, label=9)
    save(folder, 5, store.ERROR, message="disk\x1b[2J\nfull", ended=195)
    status, text, _ = show(capsys, folder)
    assert status == 0
    assert text.splitlines()[:6] == [
        "Rank 3 had the bad value.",
        "",
        "  rank 3 (node-a, cuda:1): nll_loss got label 9, but the model has 5 classes (valid: 0 to 4), at train.py, line 12",  # noqa: E501
        r"  rank 5 (node-a, cuda:1): RuntimeError: disk\x1b[2J\nfull",
        "  ranks 0-2, 4 (2 hosts): only lost contact with another rank",
        "  2 of 8 ranks left no report here.",
    ]
    assert "loss = criterion(out, y)" in text


def test_earlier_and_other_jobs_in_the_folder_are_not_mixed_in(folder, capsys):
    save(folder, 0, store.GPU, label=9)
    save(folder, 2, store.GPU, label=8, started=300, ended=390, job="another")
    save(folder, 1, store.GPU, label=7, started=300, ended=400)
    _, text, _ = show(capsys, folder)
    assert text.startswith("Rank 1 had the bad value.")
    assert "Reports of other runs in this folder: 2." in text
    assert [report["rank"] for report in json.loads(show(capsys, "--json", folder)[1])] == [1]


@pytest.mark.parametrize(
    ("outcome", "verdict"),
    [(store.GPU, "The GPU failed on rank 0, but no bad value was recorded."), (store.PEER, "that they lost.")],
)
def test_nobody_is_blamed_without_a_finding(folder, capsys, outcome, verdict):
    save(folder, 0, outcome)
    assert show(capsys, folder)[1].splitlines()[0].endswith(verdict)


def test_a_given_report_or_its_page(folder, capsys):
    save(folder, None, store.GPU, label=9)
    for path in folder.iterdir():
        assert show(capsys, path)[1].startswith("nll_loss got label 9")
    bare = folder / "from_a_notebook.json"
    bare.write_text(Report(Error("RuntimeError", "CUDA error")).to_json(), encoding="utf-16")
    assert show(capsys, bare)[1].startswith("CUDA error, and its cause is not known yet")


def test_damaged_and_foreign_files_do_not_hide_the_rest(folder, capsys):
    save(folder, 1, store.GPU, label=9)
    (folder / "config.json").write_text("[]")
    (folder / "cudadoc-cut.json").write_text('{"format": 1, "err')
    status, text, complaints = show(capsys, folder)
    assert (status, text[:6], len(complaints.splitlines())) == (0, "Rank 1", 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"Traceback \xff", "cudadoc explain"),
        (b"[" * 100_000, "not a cudadoc report"),
        (b'{"format": 2}', "needs a newer cudadoc"),
        (b'{"format": 1, "error": 3}', "cannot be a int"),
    ],
    ids=["missing", "log", "deep", "newer", "wrong_type"],
)
def test_what_is_not_a_report(tmp_path, capsys, content, message):
    if content:
        (tmp_path / "file").write_bytes(content)
    status, _, complaint = show(capsys, tmp_path / "file")
    assert status == 2
    assert message in complaint


def test_no_report_yet(capsys):
    status, _, complaint = show(capsys)
    assert status == 1
    assert "there is no report" in complaint


def test_old_reports_are_pruned_from_the_cache_alone(folder):
    for number in range(105):
        save(folder, number, store.PEER, ended=1000 + number)
    for path in [*store.own_folder().iterdir(), *folder.iterdir()]:
        os.utime(path, (0, 0))
    assert len(list(store.own_folder().iterdir())) == 105
    save(folder, 0, store.PEER, ended=time.time())
    assert (len(list(store.own_folder().iterdir())), len(list(folder.iterdir()))) == (100, 106)
