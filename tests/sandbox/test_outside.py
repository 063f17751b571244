"""The network, other programs and the keyboard. Every server and process here is the test's own."""

import select
import socket
import subprocess
import sys

import pytest

from cudadoc.sandbox import environment

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's programs and sockets")


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def was_reached(listener):
    return bool(select.select([listener], [], [], 0)[0])


def test_the_network_is_off(sandbox, server, backstops):
    host, port = address = server.getsockname()
    source = f"""
        import asyncio, socket, urllib.request
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({{}}))
        print(refused(lambda: direct.open("http://{host}:{port}/", timeout=5), OSError))
        print(refused(lambda: socket.socket().connect({address}), OSError))
        print(refused(lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", {address}), OSError))
        print(refused(lambda: asyncio.run(asyncio.open_connection(*{address})), OSError))
        assert [each.what for each in box.refusals] == ["{host}:{port}"]
    """
    advice = ' A replay has no network. To allow it, run `%config CudaDoc.replay_allow = ["network"]` and replay again.'
    named = f"The cell tried to use the network for `{host}:{port}`.{advice}"
    bare = f"A library tried to use the network.{advice}" if backstops else named  # Linux refuses the socket itself
    assert sandbox.run(source, backstops=backstops).splitlines() == [named, bare, bare, bare]
    assert not was_reached(server)


def test_the_network_can_be_allowed(sandbox, server):
    sandbox.run(f"import socket; socket.create_connection({server.getsockname()}).close()", allow=["network"])
    assert was_reached(server)


def test_a_local_server_is_out_of_reach(sandbox, backstops):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path := str(sandbox.root / "s"))
        listener.listen()
        source = f"import socket; print(refused(lambda: socket.socket(socket.AF_UNIX).connect({path!r})))"
        assert "no network" in sandbox.run(source, backstops=backstops)
        assert not was_reached(listener)


def test_seccomp_stops_native_code(sandbox):
    source = """
        import ctypes
        libc = ctypes.CDLL(None)
        print(libc.socket(2, 1, 0), libc.system(b"echo ran") != 0)
    """
    assert sandbox.run(source) == "-1 True\n"


def test_no_program_is_started(sandbox, backstops):
    source = """
        import subprocess
        for start in (
            lambda: subprocess.run(["touch", "ran"]),
            lambda: subprocess.check_output("touch ran", shell=True),
            lambda: os.popen("touch ran"),
            lambda: os.execvp("touch", ["touch", "ran"]),
            lambda: os.posix_spawnp("touch", ["touch", "ran"], {}),
        ):
            print(refused(start, OSError))
        assert os.system("touch ran") != 0
    """
    assert set(sandbox.run(source, backstops=backstops).splitlines()) == {
        "The cell tried to run `touch ran`. A replay starts no other programs. "
        'To allow them, run `%config CudaDoc.replay_allow = ["programs"]` and replay again.'
    }


def test_an_allowed_program_starts_in_a_folder_that_the_replay_made(sandbox):
    source = """
        import subprocess
        os.mkdir("frames"), subprocess.run(["touch", "first"], cwd="frames", check=True)
        print(os.listdir("frames"), refused(lambda: subprocess.run("true", cwd="no/folder"), FileNotFoundError))
    """
    assert sandbox.run(source, allow=["programs"]) == "['first'] None\n"


def test_what_the_standard_library_probes_is_not_reported(sandbox):
    source = """
        import ctypes.util, platform, uuid
        platform.processor(), platform.platform(), uuid.getnode()
        print(ctypes.util.find_library("m"), box.refusals)
    """
    assert sandbox.run(source) == "libm.so.6 []\n"


def test_only_its_own_processes_get_signals(sandbox, backstops):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        source = f"""
            import multiprocessing, time
            print(refused(lambda: os.kill({bystander.pid}, 15), PermissionError))
            own = multiprocessing.Process(target=time.sleep, args=[60])
            own.start(), own.terminate(), own.join()
            assert own.exitcode == -15
        """
        assert "never signals" in sandbox.run(source, backstops=backstops)
        bystander.communicate(b"\n")
        assert bystander.returncode == 0


def test_nothing_waits_for_the_keyboard(sandbox):
    source = """
        import getpass, pdb
        print(refused(lambda: input("Epochs? "), EOFError))
        print(refused(getpass.getpass, EOFError))
        breakpoint(), pdb.set_trace()
        assert sys.stdin.read() == ""
    """
    typed, password = sandbox.run(source).splitlines()
    assert typed.startswith("The cell tried to read an answer to `Epochs?`. Nobody can type in a replay.")
    assert "Password:" in password


def test_pools_of_every_kind_stay_contained(sandbox):
    source = """
        import concurrent.futures, multiprocessing
        from multiprocessing import shared_memory
        def work(name):
            return Path(name).write_text(name)
        with multiprocessing.get_context("spawn").Pool(1) as pool, multiprocessing.Manager() as manager:
            assert manager.list(pool.map(work, ["a"]))[:] == [1]
        with concurrent.futures.ProcessPoolExecutor(1) as pool:
            pool.submit(work, "b").result()
        memory = shared_memory.SharedMemory(create=True, size=8)
        memory.close(), memory.unlink()
        print(sorted(os.listdir()), box.refusals)
    """
    assert sandbox.run(source, scratch=sandbox.root / ("long" * 30)) == "['a', 'b'] []\n"


def test_trackers_stay_off_even_with_the_network_allowed(tmp_path):
    variables = environment(tmp_path, ["network"])
    assert (variables["WANDB_MODE"], variables.get("HF_HUB_OFFLINE")) == ("disabled", None)
    with pytest.raises(ValueError, match="not 'files'"):
        environment(tmp_path, ["files"])
