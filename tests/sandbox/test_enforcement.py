"""What the system itself refuses, whoever makes the call. Unless a test says otherwise, Landlock is missing."""

import sys
import uuid
from pathlib import Path

import pytest

from cudadoc.sandbox import landlock, seccomp
from tests.sandbox.conftest import LACKING

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces it")

CONFINED = """
import ctypes, errno, os, signal, socket, sys, tempfile, time
from pathlib import Path
from cudadoc import sandbox
scratch, libc = Path(sys.argv[1]), ctypes.CDLL(None, use_errno=True)
"""
# Each call that the machine has, by its number, on a folder's `file`, `empty`, and `link` to that file.
EVERY_CALL = """
from cudadoc.sandbox import seccomp
def every_call(folder):
    at, here = os.open(folder, os.O_RDONLY), lambda name: os.fsencode(os.path.join(folder, name))
    file, link, fd = here("file"), here("link"), os.open(here("file"), os.O_RDONLY)
    key, owner, zeros = b"user.key", (os.getuid(), -1), ctypes.create_string_buffer(32)
    endpoint, address = socket.socket(socket.AF_UNIX), b"\\1\\0/proc/self/fd/%d/socket\\0" % at
    arguments = dict(
        open=(link, os.O_WRONLY), openat=(at, b"link", os.O_TRUNC), creat=(here("a"), 0o600), truncate=(link, 1),
        mkdir=(here("b"), 0o700), mkdirat=(at, b"c", 0o700), mknod=(here("d"), 0o10600), mknodat=(at, b"e", 0o10600),
        link=(file, here("f")), linkat=(at, b"file", at, b"g", 0), symlink=(file, here("h")),
        symlinkat=(file, at, b"i"),
        bind=(endpoint.fileno(), address, len(address)), chmod=(link, 0o600), fchmod=(fd, 0o600),
        fchmodat=(at, b"link", 0o600), fchmodat2=(at, b"file", 0o600, 0), chown=(link, *owner), fchown=(fd, *owner),
        lchown=(link, *owner), fchownat=(fd, b"", *owner, 0x1000), utime=(link, None), utimes=(link, None),
        futimesat=(at, b"link", None), utimensat=(fd, None, None, 0), setxattr=(link, key, key, 1, 0),
        removexattr=(link, key), lsetxattr=(file, key, key, 1, 0), lremovexattr=(file, key),
        fsetxattr=(fd, key, key, 1, 0), fremovexattr=(fd, key), setxattrat=(at, b"link", 0, key, zeros, 16),
        removexattrat=(at, b"link", 0, key), file_setattr=(at, b"link", zeros, 24, 0), ioctl=(fd, 0x40086602, zeros),
        rename=(here("1"), here("j")), renameat=(at, b"2", at, b"k"), renameat2=(at, b"3", at, b"l", 0),
        unlink=(here("4"),), unlinkat=(at, b"5", 0), rmdir=(here("empty"),),
    )
    assert arguments.keys() == seccomp.CHANGING.keys()
    for name, values in arguments.items():
        if (number := seccomp.CHANGING[name].number) is not None:
            failed = libc.syscall(number, *(ctypes.c_long(v) if type(v) is int else v for v in (*values, 0))) < 0
            yield name, ctypes.get_errno() * failed
def furnish(folder):
    os.makedirs(f"{folder}/empty"), os.symlink("file", f"{folder}/link")
    for name in ("file", *"12345"):
        Path(folder, name).write_text("mine")
    return folder
"""


def test_every_call_is_refused_outside_scratch_and_works_inside(sandbox):
    sandbox.uncontained(CONFINED + EVERY_CALL + "furnish('data')", ".")
    source = """
        free = dict(every_call(furnish(scratch / "free")))
        (scratch / "way").symlink_to(os.path.abspath("data"))
        assert sandbox.confine(scratch)
        assert dict(every_call(furnish(scratch / "confined"))) == free
        for folder in ("data", scratch / "way", scratch / "free/../way/../data"):
            print({name: error for name, error in every_call(folder) if error != errno.EACCES})
    """
    assert sandbox.run(source, prelude=CONFINED + EVERY_CALL) == "{}\n" * 3


@pytest.mark.skipif(sys.platform != "linux" or not landlock.version(), reason="this kernel has no Landlock")
def test_landlock_stands_in_where_there_is_no_listener(sandbox):
    sandbox.uncontained(CONFINED + EVERY_CALL + "furnish('data')", ".")
    source = """
        box = sandbox.install(scratch)
        list(every_call(os.path.abspath("data")))
        Path("data/file").open("a").write("!")
        print(box.level, Path("data/file").read_text(), "Landlock" in sandbox.describe())
    """
    prelude = CONFINED + EVERY_CALL
    assert sandbox.run(source, lacking=["listener"], prelude=prelude) == "full mine! True\n"


def test_the_numbers_are_those_of_the_kernels_headers():
    generic = Path("/usr/include/asm-generic/unistd.h")
    if not generic.exists():
        pytest.skip("the kernel's headers are not installed")
    for field, header in [
        ("aarch64", generic),
        *(("x86_64", each) for each in generic.parents[1].glob("x86*/asm/unistd_64.h")),
    ]:
        lines = [line.split() for line in header.read_text().splitlines() if line.startswith("#define __NR")]
        numbers = {line[1].partition("_NR")[2].partition("_")[2]: int(line[2]) for line in lines if line[-1].isdigit()}
        for name, call in (seccomp.CHANGING | seccomp.OPAQUE).items():
            if name in numbers or call.x86_64 < 451:  # later ones are newer than some headers
                assert getattr(call, field) == numbers.get(name), name


def test_ways_round_through_scratch_descriptors_and_devices(sandbox):
    sandbox.write("kept", "mine")
    source = """
        def error(action, *arguments):
            try:
                action(*arguments)
            except OSError as error:
                return errno.errorcode[error.errno]
        write = lambda path: os.close(os.open(path, os.O_WRONLY | os.O_CREAT))
        kept, log = os.path.abspath("kept"), open(scratch.with_name("log"), "w")
        assert sandbox.confine(scratch)
        os.chdir(scratch)
        os.symlink(kept + "_new", "dangling"), os.symlink("loop", "loop"), write("own")
        reading = os.open(kept, os.O_RDONLY)
        for way in [
            (os.link, kept, "hard"), (os.rename, kept, "moved"), (os.rename, "own", kept), (write, "dangling"),
            (write, f"/dev/fd/{reading}"), (write, f"/proc/thread-self/fd/{reading}"), (write, f"{scratch}_sibling"),
        ]:
            assert error(*way) == "EACCES", way
        for way in [
            (write, os.devnull), (write, "/dev/stdout"), (os.lchown, "dangling", -1, -1),
            (write, f"/proc/self/fd/{os.memfd_create('x')}"), (os.unlink, "dangling"), (log.write, "x"), (log.close,),
        ]:
            assert error(*way) is None, way
        print(error(os.mkdir, kept), error(os.unlink, kept + "_new"), error(write, "loop"), libc.mkdir(-1, 0))
        print(libc.syscall(437, -100, kept.encode(), bytes([1] + [0] * 23), 24), libc.syscall(425, 1, bytes(120)))
    """
    assert sandbox.run(source, prelude=CONFINED) == "EEXIST ENOENT ELOOP -1\n-1 -1\n"


def test_only_its_own_shared_memory_is_writable_and_none_is_left(sandbox):
    users = Path("/dev/shm", f"cudadoc-test-{uuid.uuid4().hex}")
    users.write_text("mine")
    source = f"""
        import multiprocessing
        ready, told = os.pipe()
        if child := os.fork():
            os.close(told), os.read(ready, 1), sandbox.dismiss(child), os.wait(), sys.exit()
        assert sandbox.confine(scratch)
        multiprocessing.get_context("fork").Lock()
        users, own = b"{users}", b"{users}-own"
        print(libc.creat(own, 0o600) > 0, libc.truncate(own, 1))
        print(libc.creat(users, 0o600), libc.unlink(users), libc.rename(own, users), libc.link(users, own + b"2"))
        sys.stdout.flush(), os.close(told), time.sleep(900)
    """
    try:
        assert sandbox.run(source, prelude=CONFINED) == "True 0\n-1 -1 -1 -1\n"
        assert [path.read_text() for path in users.parent.glob(users.name + "*")] == ["mine"]
    finally:
        users.unlink()


def test_the_supervisor_stands_in_for_its_child(sandbox):
    source = """
        import random
        def status(work):
            ended, held = os.pipe()
            if not (child := os.fork()):
                os.register_at_fork(before=lambda: Path("handler").touch())
                random.seed(1)
                assert sandbox.confine(scratch) and random.random() == random.Random(1).random()
                os._exit(work() or 0)
            os.close(held), os.read(ended, 1)  # until every descendant has ended
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

        def nested():
            (inner := Path(tempfile.mkdtemp(dir=scratch))).joinpath("file").touch()
            return 5 if sandbox.install(inner).level == "full" and libc.mkdir(b"new", 0o700) else 1

        def orphan():
            supervisor, child = os.getppid(), os.getpid()
            if not libc.fork():
                os.kill(supervisor, signal.SIGKILL)
                while os.getppid() == child:
                    time.sleep(0.01)
                print(libc.mkdir(b"new", 0o700), flush=True)
                return 0
            time.sleep(900)

        def under_signals():
            signal.signal(signal.SIGALRM, lambda *_: None)
            signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
            for _ in range(300):
                os.mkdir(scratch / "again"), os.rmdir(scratch / "again")

        print(*map(status, [lambda: 3, lambda: ctypes.string_at(1), nested, orphan, under_signals]))
    """
    assert sandbox.run(source, prelude=CONFINED) == "-1\n3 -11 5 -9 0\n"


def test_a_plain_user_is_confined_too(sandbox):
    """If the tests run as root, the process gives that up first."""
    source = """
        import resource, shutil
        root = Path(tempfile.mkdtemp(dir="/tmp"))
        if child := os.fork():
            os.waitpid(child, 0), shutil.rmtree(root), sys.exit()
        if not os.getuid():
            os.chown(root, 65534, 65534), os.setgid(65534), os.setuid(65534)
        os.chdir(root), os.mkdir("scratch")
        print(sandbox.confine(root / "scratch"), libc.mkdir(b"new", 0o700), libc.mkdir(b"scratch/new", 0o700))
    """
    assert sandbox.run(source, prelude=CONFINED) == "True -1 0\n"


def test_a_refused_native_write_is_named(sandbox):
    pytest.importorskip("pyarrow")
    sandbox.write("table/part-0.parquet", "mine")
    source = """
        import pyarrow.dataset, sqlite3
        table, how = pyarrow.table({"x": [1]}), dict(format="parquet", existing_data_behavior="overwrite_or_ignore")
        print(refused(lambda: pyarrow.dataset.write_dataset(table, "table", **how)))
        print(refused(lambda: sqlite3.connect(":memory:").execute("vacuum into 'copy.db'")))
        print(refused(lambda: {}["copy.db"]), [os.path.relpath(each.what) for each in box.refusals])
    """
    arrow, sqlite, others = sandbox.run(source).splitlines()
    assert arrow.startswith(f"The cell tried to make a direct change to `{sandbox.folder}/table/part-0.parquet`.")
    assert f"`{sandbox.folder}/copy.db`" in sqlite
    assert others == "None ['table/part-0.parquet', 'copy.db']"


@pytest.mark.parametrize("lacking", [["landlock"], []], ids=["without_landlock", "as_it_is"])
def test_an_allowed_program_cannot_change_files_either(sandbox, lacking):
    sandbox.write("kept", "mine")
    source = """
        import subprocess
        subprocess.run("cat kept; echo x > kept; chmod 0 kept; touch kept; sed -i s/m/x/ kept; rm -f kept", shell=True)
        print(box.refusals[0].what)
    """
    assert sandbox.run(source, allow=["programs"], lacking=lacking) == f"mine{sandbox.folder}/kept\n"


WRITING_CELL = """
ctypes.CDLL(None).mkdir(b"made%d" % os.getpid(), 0o700)
torch.ones(3).cuda()[torch.tensor([3]).cuda()].cpu()
"""


@pytest.mark.parametrize("lacking", [["landlock"], ["landlock", "listener"]], ids=["without_landlock", "with_nothing"])
def test_a_replay_that_was_asked_for_changes_no_file(notebook, lacking):
    load = "%load_ext cudadoc\n%config CudaDoc.auto_replay = False\nimport torch"
    notebook.ok(LACKING.format(lacking=lacking), load, "large = torch.ones(10**6)")
    notebook.run(f"large{WRITING_CELL}")

    replay = notebook.report("replay")["replay"]

    assert len(list(notebook.folder.glob("made*"))) == 1
    notebook.ok("del large", "%cudadoc restore large")  # saving large host data needs no containment
    assert notebook.value("large.sum().item()") == 10**6
    if "listener" in lacking:
        assert replay["state"] == "not_run"
        assert "neither a seccomp listener nor Landlock" in replay["detail"]
    else:
        assert (replay["state"], replay["containment"]) == ("reproduced", "full")
