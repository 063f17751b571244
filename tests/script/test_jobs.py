"""Several ranks or devices. Ranks talk over gloo on loopback."""

import socket
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")

TRAIN = """
    import os, torch, torch.distributed as dist, torch.nn.functional as F
    def train(rank):
        net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 5).cuda())
        for step in range(4):
            labels = torch.tensor([0, 9 if (rank, step) == (1, 2) else 1, 2], device="cuda")
            loss = F.cross_entropy(net(torch.ones(3, 4, device="cuda")), labels)
            loss.item()
            loss.backward()
"""
LINE = 'loss = F.cross_entropy(net(torch.ones(3, 4, device="cuda")), labels)'


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def assert_blames_rank_one(reports):
    [report] = [report for report in reports if report["finding"]]
    assert (report["rank"], report["host"], report["process"]["device"]) == (1, socket.gethostname(), "cuda:0")
    assert (report["finding"]["site"]["code"], report["finding"]["bad_values"]) == (LINE, [9])


def test_torchrun_with_one_bad_label(project, needs_gpu):
    script = project.write("train.py", TRAIN, "dist.init_process_group('gloo')\ntrain(dist.get_rank())")
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    result = project.python(*f"{launcher} -m cudadoc run --report-dir out".split(), script, GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 1
    reports = project.reports("out")
    assert_blames_rank_one(reports)
    assert sorted(report["rank"] for report in reports) == [0, 1]
    assert result.stderr.count("cudadoc: ") == 1
    verdict, _, culprit, peer, *_ = project.cudadoc("show", "out").stdout.splitlines()
    assert verdict == "Rank 1 had the bad value."
    assert culprit.startswith(f"  rank 1 ({socket.gethostname()}, cuda:0): cross_entropy got label 9")
    assert peer.startswith("  rank 0")
    assert "only lost contact" in peer or "was stopped by SIGTERM" in peer  # torchrun races with gloo


@pytest.mark.thorough
def test_workers_of_multiprocessing_spawn(project, needs_gpu):
    main = """
        def worker(rank):
            dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/meeting", rank=rank, world_size=2)
            train(rank)
        if __name__ == "__main__":
            torch.multiprocessing.spawn(worker, nprocs=2)
    """
    result = project.cudadoc("run", project.write("train.py", TRAIN, main), GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 1
    assert_blames_rank_one(project.reports())


@pytest.mark.parametrize(
    ("ending", "outcome", "shown"),
    [
        ("os.kill(os.getpid(), 15)", "stopped", "was stopped by SIGTERM"),
        ("os.kill(os.getpid(), 9)", "error", "ended by SIGKILL"),
        ("raise SystemExit(3)", "error", "exited with status 3"),
    ],
)
def test_a_rank_that_fails_otherwise_is_noted_silently(project, ending, outcome, shown):
    result = project.cudadoc("run", project.write("train.py", f"import os\n{ending}"), RANK=2, WORLD_SIZE=4)
    assert (bool(result.returncode), result.stderr) == (True, "")
    assert [(report["rank"], report["outcome"]) for report in project.reports()] == [(2, outcome)]
    summary = project.cudadoc("show").stdout
    assert summary.startswith("No rank here reported a GPU failure.")
    assert shown in summary


@pytest.mark.simulated
def test_a_rank_that_lost_its_peer_never_waits_for_the_gpu(project):
    script = """
        import atexit, ctypes, torch, cudadoc.script.inspection
        cudadoc.script.inspection._PATIENCE = 0.1
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        torch.zeros(3, device="cuda")[torch.tensor([1], device="cuda")]
        runtime = ctypes.CDLL(None)
        runtime.simcuda_stall()  # as behind a collective that cannot finish
        before = runtime.simcuda_counter(b"syncs")
        atexit.register(lambda: print(runtime.simcuda_counter(b"syncs") - before))
        raise RuntimeError("Connection closed by peer [127.0.0.1]:4")
    """
    result = project.cudadoc("run", project.write("train.py", script), GLOO_SOCKET_IFNAME="lo")
    assert (result.returncode, result.stdout) == (1, "0\n")
    assert "cudadoc" not in result.stderr
    assert [(report["rank"], report["outcome"]) for report in project.reports()] == [(0, "peer")]
