"""`cudadoc run` against `python` itself, on programs that never touch the GPU."""

import os
import py_compile
import signal
import sys
import zipapp

import psutil
import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the supervisor runs on Linux only")

ABOUT_ITSELF = """
    import sys, __main__
    print(sys.argv, sys.path, __name__, __file__, __package__, __doc__)
    print(__spec__ and __spec__.name, type(__loader__), sorted(globals()), vars(__main__) is globals())
    print(input(), "torch" in sys.modules)
"""
PROGRAMS = {
    "exception": "def f():\n    raise ValueError('no')\ntry:\n    f()\nfinally:\n    print('clean')",
    "syntax_error": "print(1)\nx = (",
    "status": "import sys; sys.exit(7)",
    "message": "import sys; sys.exit('goodbye')",
    "hard_exit": "import os; os._exit(9)",
    "interrupt": "raise KeyboardInterrupt",
    "abort": "import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.abort()",
    "own_hook": "import sys\nsys.excepthook = lambda kind, error, tb: print('hook', tb.tb_lineno)\n1 / 0",
    "thread_then_atexit": """
        import atexit, threading, time
        atexit.register(print, "last")
        threading.Thread(target=lambda: (time.sleep(0.1), print("thread"))).start()
    """,
    "annotations": "def f(x: int): ...\nprint(f.__annotations__)",
    "spawn": """
        import multiprocessing
        def double(x):
            return 2 * x
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(double, [1, 2]))
    """,
    "signal_mask": "import signal; print(signal.pthread_sigmask(0, []), signal.getsignal(signal.SIGTERM))",
}


def assert_same(project, *command):
    plain, watched = project.python(*command, typed="hi\n"), project.cudadoc("run", *command, typed="hi\n")
    assert (watched.returncode, watched.stdout, watched.stderr) == (plain.returncode, plain.stdout, plain.stderr)
    assert project.reports() == []
    assert list(project.home.glob("running/*")) == []
    return plain


@pytest.mark.parametrize(
    "target", ["sub/about.py", "./sub/about.py", "sub", "sub.pyz", "about.pyc", "-m sub.about", "-m sub"]
)
def test_the_program_sees_what_python_would_show_it(project, target):
    source = project.write("sub/about.py", ABOUT_ITSELF)
    project.write("sub/__main__.py", ABOUT_ITSELF)
    zipapp.create_archive(source.parent)
    py_compile.compile(source, project.folder / "about.pyc")
    assert assert_same(project, *target.split(), "--guard", "--", "-h", "two words", "").stdout.endswith("hi False\n")


@pytest.mark.parametrize("name", PROGRAMS)
def test_output_and_status_are_unchanged(project, name):
    plain = assert_same(project, project.write("program.py", PROGRAMS[name]).name)
    assert plain.returncode or plain.stdout


def test_the_status_is_known_before_torch_is_imported(project):
    script = project.write("main.py", "import cudadoc, sys\nprint(cudadoc.status(), 'torch' in sys.modules)")
    assert project.python(script).stdout == "off False\n"
    assert project.cudadoc("run", script).stdout == "watching False\n"


def test_a_missing_module_fails_as_in_python(project):
    assert assert_same(project, "-m", "no_such_module").returncode == 1


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run nothing.py", "can't open file"),
        ("run --guard", "name a script"),
        ("run python train.py", "leave out `python`"),
        ("run --gaurd train.py", "unrecognized arguments: --gaurd"),
        ("", "required: COMMAND"),
    ],
)
def test_mistakes_on_the_command_line(project, command, message):
    result = project.cudadoc(*command.split())
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_a_home_that_cannot_be_written_does_not_stop_the_script(project):
    project.home.write_text("a file is in the way")
    result = project.cudadoc("run", project.write("program.py", "print('fine')"))
    assert (result.returncode, result.stdout, result.stderr) == (0, "fine\n", "")


@linux_only
@pytest.mark.parametrize("send", [os.kill, getattr(os, "killpg", None)], ids=["to_the_command", "to_its_group"])
def test_a_signal_arrives_once(project, send):
    script = """
        import signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGTERM])
        print("ready", flush=True)
        while signal.sigwait([signal.SIGUSR1, signal.SIGTERM]) == signal.SIGUSR1:
            print("got it", flush=True)
        sys.exit(5)
    """
    with project.start("-m", "cudadoc", "run", project.write("wait.py", script), start_new_session=True) as process:
        assert process.stdout.readline() == "ready\n"
        send(process.pid, signal.SIGUSR1)
        assert process.stdout.readline() == "got it\n"
        process.terminate()  # passed on after any second SIGUSR1 would have been
        assert process.stdout.read() == ""
    assert process.returncode == 5


@linux_only
def test_killing_the_command_leaves_no_process_behind(project):
    script = project.write("wait.py", "import time; print('ready', flush=True); time.sleep(600)")
    with project.start("-m", "cudadoc", "run", script) as process:
        process.stdout.readline()
        assert psutil.Process(process.pid).children()
        process.kill()
        assert process.communicate(timeout=60) == ("", "")  # which needs every holder of the pipes to have gone
