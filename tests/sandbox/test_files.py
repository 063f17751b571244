"""File changes look real from inside, and never reach the user's disk."""

import os
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="compares with Linux's error numbers")

RANDOM_CHANGES = """
    import os, random, shutil
    from pathlib import Path

    def tree():
        return sorted(
            (path, os.readlink(path) if os.path.islink(path) else os.path.isfile(path) and Path(path).read_text(),
             os.lstat(path).st_mode)
            for folder, folders, files in os.walk(".") for path in (f"{folder}/{name}" for name in folders + files)
        )

    def write(path, mode):
        with open(path, mode) as file:
            return file.write(mode)

    def within(folder):
        back = os.getcwd()
        os.chdir(folder)
        try:
            return os.path.relpath(os.getcwd(), back), sorted(os.listdir()), write("c", "a")
        finally:
            os.chdir(back)

    ONE = [
        os.mkdir, os.makedirs, os.rmdir, os.remove, shutil.rmtree, within, os.path.exists, os.readlink,
        *(lambda path, mode=mode: write(path, mode) for mode in ("w", "a", "x", "r+")),
        lambda path: os.truncate(path, 1), lambda path: os.chmod(path, 0o750), lambda path: Path(path).touch(),
        lambda path: Path(path).read_text(), lambda path: sorted(os.listdir(path)),
        lambda path: sorted((entry.path, entry.is_dir(), entry.is_symlink()) for entry in os.scandir(path)),
        lambda path: os.symlink("a", path), lambda path: os.path.relpath(os.path.realpath(path)),
    ]
    TWO = [os.rename, os.replace, os.rename, shutil.move, shutil.copy2, shutil.copyfile]
    for seed in sorted(os.listdir()):
        os.chdir(seed)
        chance = random.Random(seed)
        for step in range(40):
            paths = ["/".join(chance.choices("abc", k=chance.choice([1, 1, 2, 2, 3]))) for _ in range(2)]
            number = chance.randrange(len(ONE + TWO))
            try:
                result = (ONE + TWO)[number](*paths[: 1 + (number >= len(ONE))])
            except OSError as error:
                result = type(error).__name__, error.errno
            print(seed, step, number, paths, result, tree())
        os.chdir("..")
"""


def test_random_changes_behave_as_on_a_real_disk(sandbox):
    """The seed of each round is its folder's name. CUDADOC_FUZZ_ROUNDS makes this longer."""
    for seed in range(int(os.environ.get("CUDADOC_FUZZ_ROUNDS", "20"))):
        for name in ("a/a/a", "a/a/b", "a/b", "b"):
            sandbox.write(f"{seed}/{name}", name)
        (sandbox.folder / f"{seed}/a/c").symlink_to("a")
    contained = sandbox.run(RANDOM_CHANGES, backstops=False).splitlines()
    for inside, outside in zip(contained, sandbox.uncontained(RANDOM_CHANGES).splitlines(), strict=True):
        assert inside == outside


def test_the_standard_library(sandbox, backstops):
    sandbox.write("data/rows.csv", "a,b")
    sandbox.write("old.log", "before\n")
    sandbox.uncontained("import sqlite3; sqlite3.connect('runs.db').executescript('create table t(x)')")
    (sandbox.user / "tmp" / "earlier").write_text("from an earlier cell")
    source = """
        import glob, gzip, io, logging, mmap, shelve, shutil, sqlite3, tarfile, tempfile, zipfile
        logging.basicConfig(filename="old.log")
        logging.error("after")
        assert Path("old.log").read_text() == "before\\nERROR:root:after\\n"
        with open("data/rows.csv", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
            mapped[:1] = b"z"
        shutil.unpack_archive(shutil.make_archive("packed", "gztar", "data"), "unpacked")
        shutil.copytree("unpacked", "copied")
        shutil.rmtree("data")
        assert (glob.glob("c*/*.csv"), Path("copied/rows.csv").read_text()) == (["copied/rows.csv"], "z,b")
        with io.FileIO("raw", "w") as file:
            assert (file.write(b"x"), file.name) == (1, "raw")
        with tempfile.NamedTemporaryFile(dir=".") as file, tempfile.TemporaryFile(dir=".") as unnamed:
            assert os.path.exists(file.name) and unnamed.write(b"x")
        with shelve.open("shelf") as shelf:
            shelf["key"] = 1
        with sqlite3.connect("runs.db") as database:
            database.execute("insert into t values (1)")
        assert sqlite3.connect("runs.db").execute("select * from t").fetchall() == [(1,)]
        Path.home().joinpath(".settings").write_text("x")
        Path("made.py").write_text("value = 3")
        sys.path.insert(0, os.getcwd())
        import made
        print(made.value, Path(tempfile.gettempdir(), "earlier").read_text(), box.refusals)
    """
    assert sandbox.run(source, backstops=backstops) == "3 from an earlier cell []\n"


def test_open_names_the_callers_path_and_takes_an_opener(sandbox):
    sandbox.write("data/kept", "mine")
    source = """
        import io, os
        for opens in (open, io.FileIO):
            for path, mode in [("data/new", "a"), (b"data/new", "r"), ("data/new", "x"), ("data", "r"), ("n/a", "w")]:
                try:
                    print(repr(opens(path, mode).name))
                except OSError as error:
                    print(error)
        open("data/kept", "w", -1, None, None, None, True, None).write("by position")
        open("data/kept", "a", opener=os.open).write(", by an opener")
        print(open(file="data/kept").read())
    """
    assert sandbox.run(source, backstops=False) == sandbox.uncontained(source)


def test_metadata_and_links_stay_untouched(sandbox, backstops):
    sandbox.write("kept", "mine")
    (sandbox.folder / "link").symlink_to(sandbox.folder / "kept")
    source = """
        with open("kept") as file:
            os.chmod(file.fileno(), 0o600)
            Path(f"/proc/self/fd/{file.fileno()}").write_text("by descriptor")
        os.utime("link", (1, 1))
        os.link("kept", "hard")
        Path("hard").write_text("by hard link")
        folder = os.open(".", os.O_RDONLY)
        os.unlink("link", dir_fd=folder)
        print(Path("kept").read_text(), sorted(os.listdir(folder)))
    """
    assert sandbox.run(source, backstops=backstops) == "by hard link ['hard', 'kept']\n"


def test_a_walk_round_a_loop_of_links_ends(sandbox):
    (sandbox.folder / "again").symlink_to(".")
    source = "import glob; print(len(glob.glob('**', recursive=True)))"
    assert sandbox.run(source) == sandbox.uncontained(source)


def test_a_fork_shares_the_changes_and_the_refusals(sandbox):
    sandbox.write("data/kept", "mine")
    source = """
        kept = os.path.abspath("data/kept")
        assert os.listdir("data") == ["kept"] and os.path.exists(kept)
        if not os.fork():
            os.rename("data", "moved")
            Path("moved/kept").write_text("changed")
            os._exit(os.system("true") and 0)
        os.wait()
        print(os.listdir(), Path("moved/kept").read_text(), len(box.refusals), os.path.exists(kept))
    """
    assert sandbox.run(source) == "['moved'] changed 1 False\n"


def test_renaming_a_data_set_copies_nothing(sandbox):
    sandbox.write("data/large", "x" * 1_000_000)
    assert (
        sandbox.run("os.rename('data', 'old'); os.rename('old/large', 'l'); print(os.path.getsize('l'))") == "1000000\n"
    )
    assert sum(path.stat().st_size for path in sandbox.scratch.rglob("*") if path.is_file()) < 10_000


def test_a_file_too_large_to_copy_is_refused(sandbox):
    sandbox.write("large", "x" * 1000)
    source = """
        import shutil, types
        shutil.disk_usage = lambda _: types.SimpleNamespace(free=1500)
        print(refused(lambda: open("large", "a"), OSError))
        open("large", "w").close()
    """
    assert "Open the file read-only" in sandbox.run(source)


def test_a_pipe_is_not_written_to(sandbox):
    os.mkfifo(sandbox.folder / "pipe")
    assert "direct change" in sandbox.run("print(refused(lambda: open('pipe', 'w')))")


def test_an_ordinary_error_is_not_put_down_to_containment(sandbox):
    assert sandbox.run("print(refused(lambda: open('missing')), refused(lambda: 1 / 0))") == "None None\n"
