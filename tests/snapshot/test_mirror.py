"""The copies of GPU tensors, in a kernel."""

import time

import pytest

MIRROR = "__import__('cudadoc').notebook.extension.loaded.session.state._snapshotter.mirror"
COPY_IS_RIGHT = f"""
def copy_is_right(tensor):
    for copy in {MIRROR}._copies.values():
        if 0 <= (start := tensor.data_ptr() - copy.address) < copy.size:
            data = copy.data[start : start + tensor.nbytes].view(tensor.dtype)
            return torch.equal(data, tensor.detach().cpu().flatten())
    return False
"""


@pytest.fixture(scope="module", autouse=True)
def quick_resets(living_kernel):
    """`%reset` collects garbage, which need not walk all that torch has imported."""
    living_kernel.ok("import gc, numpy, torch._dynamo\ngc.freeze()")


@pytest.mark.simulated
@pytest.mark.colab
def test_only_what_has_changed_is_copied_and_not_for_a_cell_without_tensors(guarded):
    guarded.ok("a, b = torch.rand(10**6).cuda(), torch.rand(10**6).cuda()\ndef f():\n    return len(a)")

    def copied(cell):
        before = guarded.counter("bytes_to_host")
        guarded.ok(cell)
        return round((guarded.counter("bytes_to_host") - before) / 4e6, 2)

    cells = ["x = 1", "f()", "f()", "a.data[5] = 2", "f()", "f()", "b = 0"]
    assert [copied(cell) for cell in cells] == [0, 2, 0, 0, 1, 0, 0]


@pytest.mark.colab
def test_writes_that_the_version_counter_misses_are_seen(guarded):
    guarded.ok(
        COPY_IS_RIGHT,
        "net = nn.Sequential(nn.Linear(2, 300_000), nn.BatchNorm1d(300_000)).cuda()",
        "optimizer = torch.optim.Adam(net.parameters(), fused=True)",
        "net(torch.randn(4, 2).cuda()).pow(3).sum().backward()\noptimizer.step()",
        "net[1].bias.data.copy_(net[1].bias.data.flip(0))",
        "net;",
    )

    assert guarded.value("[copy_is_right(each) for each in net.state_dict().values()]") == [True] * 7


@pytest.mark.colab
def test_deleting_frees_the_gpu_the_copy_and_host_data_at_once(guarded):
    guarded.ok(
        "import gc, weakref, numpy\ngc.collect()\nclass Row: pass",
        "model, array, rows = nn.Linear(1000, 1000).cuda(), numpy.ones(10**6), [Row() for _ in range(10**5)]",
        "watched, before = [weakref.ref(array), weakref.ref(rows[0])], torch.cuda.memory_allocated()",
        "len(array), len(rows), model.weight.shape\ndel model, array, rows\n"
        "freed = before - torch.cuda.memory_allocated()\n"
        "gone = [each() is None for each in globals()['wat' + 'ched']]",
    )

    assert guarded.value("[gone, freed >= 4 * 10**6]") == [[True, True], True]
    assert guarded.value(f"{MIRROR}.size") < 10**5


def test_inputs_come_first_then_what_trains_then_frozen_weights(guarded):
    guarded.ok(
        COPY_IS_RIGHT,
        "frozen, trained = (nn.Parameter(torch.rand(10**6).cuda(), trains) for trains in (False, True))",
        "inputs, small = torch.rand(10**6).cuda(), nn.Parameter(torch.rand(9).cuda(), False)",
    )
    copied = []
    for limit in (1, 5, 9, 13):
        guarded.ok(f"%config CudaDoc.snapshot_mb = {limit}", "frozen, trained, inputs, small;")
        copied.append(guarded.value("[int(copy_is_right(each)) for each in (small, inputs, trained, frozen)]"))

    assert copied == [[1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 1, 1]]


def test_a_models_frozen_weights_are_copied_all_or_not_at_all(guarded):
    frozen = "nn.Sequential(*(nn.Linear(400, 400) for _ in range({}))).requires_grad_(False).cuda()"
    guarded.ok(COPY_IS_RIGHT, "%config CudaDoc.snapshot_mb = 12")
    guarded.ok(f"a, b = {frozen.format(30)}, {frozen.format(5)}\nunnamed = nn.Linear(1000, 1000).cuda()", "a, b;")

    copied = guarded.value("[sum(copy_is_right(layer.weight) for layer in model) for model in (a, b, [unnamed])]")

    assert copied == [1, 5, 1]  # the first megabyte of a model's smallest tensors is always copied


def test_with_no_time_nothing_is_copied_and_the_cell_still_runs(guarded):
    guarded.ok("%config CudaDoc.snapshot_seconds = 0", "large = torch.rand(10**6).cuda()")
    try:
        assert guarded.ok("len(large)").shown == "1000000"
        assert guarded.value(f"{MIRROR}.size") == 0
    finally:
        guarded.ok("%config CudaDoc.snapshot_seconds = 5")


def test_the_copies_give_way_when_memory_runs_short(guarded):
    guarded.ok("import time, cudadoc.support.memory\nlarge = torch.rand(2 * 10**7).cuda()")
    cell = f"""
len(large)
before, real, cudadoc.support.memory.available = {MIRROR}.size, cudadoc.support.memory.available, lambda: 0
for _ in range(600):
    time.sleep(0.05 * ({MIRROR}.size > 0))
cudadoc.support.memory.available = real
"""
    guarded.ok(cell)

    assert guarded.value(f"[before, {MIRROR}.size]") == [8 * 10**7, 0]


def test_snapshots_draw_no_random_numbers(guarded):
    draw = "[torch.rand(1).item(), torch.rand(1, device='cuda').item(), random.random(), numpy.random.rand()]"
    seed = (
        "import random, numpy\nx = torch.ones(9).cuda()\ntorch.manual_seed(1), random.seed(1), numpy.random.seed(1)\n"
    )
    guarded.ok(f"{seed}at_once = {draw}", seed, "x + 1", f"later = {draw}")

    assert guarded.value("at_once == later")


def test_memory_at_an_odd_address_is_copied_without_killing_the_gpu(guarded):
    guarded.ok(COPY_IS_RIGHT, "odd = torch.from_dlpack(torch.zeros(1_000_001, device='cuda')[1:])", "odd += 1", "odd;")

    assert guarded.value("[odd.data_ptr() % 8, copy_is_right(odd)]") == [4, True]


@pytest.mark.simulated
@pytest.mark.colab
def test_thousands_of_small_tensors_take_few_calls_into_cuda(guarded):
    guarded.ok(COPY_IS_RIGHT, "many = [torch.full((4,), n, device='cuda') for n in range(3000)]")
    before = guarded.counter("launches")

    guarded.ok("many[1500].add_(1)", "len(many)")

    assert guarded.counter("launches") - before < 500
    assert guarded.value("all(map(copy_is_right, many[::50]))")


@pytest.mark.colab
def test_modes_that_span_cells_are_neither_disturbed_nor_heard_from(guarded, take_faults):
    guarded.ok("x = torch.ones(10**6).cuda()\nmode = torch.inference_mode(); mode.__enter__();", "x.add_(1);")
    guarded.ok("x.add_(1); torch.cuda.set_sync_debug_mode(2)")
    try:
        assert (
            guarded.ok("x.add_(1); print(torch.is_inference_mode_enabled(), torch.cuda.get_sync_debug_mode())").shown
            == "True 2\n"
        )
    finally:
        guarded.ok("torch.cuda.set_sync_debug_mode(0); mode.__exit__(None, None, None)")

    assert guarded.ok("x.add_(1);").shown == ""


def test_unloading_frees_the_copies_and_ends_their_watchdog(guarded):
    guarded.ok("import threading\nlarge = torch.rand(2 * 10**7).cuda()", f"len(large); mirror = {MIRROR}")
    assert guarded.value("mirror.size") == 8 * 10**7

    guarded.ok("%unload_ext cudadoc", "mirror._watchdog.join(30)")

    assert guarded.value("[mirror.size, mirror._watchdog.is_alive()]") == [0, False]


STOP = "F.embedding(torch.tensor([9]).cuda(), torch.ones(2, 2).cuda())"
HELD_WRITER = f"""
import os, pathlib, threading, time, cudadoc.snapshot.saved as saved
def held(*arguments, real=saved.write_copies, **named):
    pathlib.Path("score").write_text(pathlib.Path("/proc/self/oom_score_adj").read_text())
    while not os.path.exists("go"):
        time.sleep(0.02)
    real(*arguments, **named)
def wait(mirror={MIRROR}):
    del mirror._wait_for_readers
    pathlib.Path("waiting").touch()
    return mirror._wait_for_readers()
weights = nn.Parameter(torch.zeros(5 * 10**6).cuda())
real_write, saved.write_copies = saved.write_copies, held
"""


@pytest.mark.colab
def test_the_copies_are_not_replaced_under_a_writer_which_goes_first_and_survives_an_interrupt(guarded):
    guarded.ok("%config CudaDoc.auto_replay = False", HELD_WRITER)
    request = guarded.send(f"{MIRROR}._wait_for_readers = wait\nweights.data += 1\nweights, {STOP}")
    try:
        while not (guarded.folder / "waiting").exists():
            time.sleep(0.02)
        guarded.manager.interrupt_kernel()
        assert guarded.wait(request).reports
    finally:
        (guarded.folder / "go").touch()
        guarded.ok("saved.write_copies = real_write", "%config CudaDoc.auto_replay = True")

    guarded.ok("%cudadoc restore --overwrite weights")
    assert (guarded.value("weights.max().item()"), (guarded.folder / "score").read_text()) == (0, "1000\n")


SLOW_COPY = """
import pathlib, time, cudadoc.snapshot.mirror as module
def wait_once(span, real=module._readable):
    module._readable = real
    pathlib.Path("copying").touch()
    time.sleep(120)
"""


@pytest.mark.colab
def test_an_interrupt_during_a_snapshot_stops_the_cell_and_spoils_no_later_one(guarded):
    guarded.ok(
        SLOW_COPY, "import gc\nweights = torch.zeros(10**6).cuda()", "weights += 1\nmodule._readable = wait_once"
    )
    request = guarded.send("weights += 1")
    while not (guarded.folder / "copying").exists():
        time.sleep(0.05)

    guarded.manager.interrupt_kernel()

    assert guarded.wait(request).error.startswith("KeyboardInterrupt")
    assert guarded.value("[weights.mean().item(), gc.isenabled()]") == [1, True]
    assert guarded.run(f"weights += 1\n{STOP}").reports
    guarded.ok("%cudadoc restore --overwrite weights")
    assert guarded.value("weights.mean().item()") == 1


TRAINING_THREAD = """
import threading, time
model, quiet, done = nn.Linear(600, 600).cuda(), nn.Linear(600, 600).cuda(), threading.Event()
for weight in model.parameters():
    weight.data.zero_()
def train(weights=list(model.parameters())):
    while not done.is_set():
        for weight in weights:
            weight.data.add_(1)
thread = threading.Thread(target=train)
thread.start()
"""


def test_a_thread_that_trains_across_cells_goes_on_and_its_weights_never_come_back_torn(guarded):
    guarded.ok(TRAINING_THREAD)
    try:
        expected = guarded.value("quiet.weight.sum().item()")
        assert [guarded.ok("model, quiet;").shown for _ in range(3)] == [""] * 3
        assert guarded.run(f"model, quiet\n{STOP}").reports
        assert guarded.value("thread.is_alive()")
    finally:
        guarded.ok("done.set(); thread.join()")
    assert guarded.value("torch.cat([model.weight.flatten(), model.bias]).unique().numel()") == 1

    told = guarded.ok("del model, quiet", "%cudadoc restore").text

    assert guarded.value("quiet.weight.sum().item()") == expected
    if guarded.value("'model' in globals()"):  # the thread got no time during the snapshot
        # It may have paused inside a kernel, which the simulator runs on the CPU. At any one moment, the elements
        # that it has reached are one ahead of the rest.
        values = guarded.value("torch.cat([model.weight.flatten(), model.bias]).cpu().unique_consecutive().tolist()")
        assert values in ([values[0]], [values[0], values[0] - 1])
    else:
        assert "which held data that another thread was changing" in told
