"""Variables go through a snapshot and a file, and come back. Host tensors suffice for this part."""

import os
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cudadoc.program.source.cell import Cell
from cudadoc.snapshot import Snapshotter, saved, state_files
from cudadoc.snapshot.archive import Archive, StateError, Writer
from cudadoc.snapshot.loading import Loader
from cudadoc.snapshot.memory_blocks import checksums
from cudadoc.snapshot.missing import Missing


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("state") / "file"


def namespace_of(source):
    namespace = {"__name__": "__main__"}
    exec("import torch\n" + source, namespace)
    return namespace


def round_trip(namespace, text, path, meanwhile=""):
    snapshotter = Snapshotter(namespace, {"__builtins__": namespace.get("__builtins__")})
    snapshot = snapshotter.take(Cell(text), None, 60)
    exec(meanwhile, namespace)
    path.unlink(missing_ok=True)
    with open(path, "wb") as file:
        saved.write_copies(snapshot, writer := Writer(file), 10**9)
        saved.finish(snapshot, snapshotter.variables(), writer, {})
    path.chmod(0o600)
    loaded = {}
    loaded.update(Loader([Archive(path)], loaded).variables("reached"))
    return loaded


DATA = st.recursive(
    st.none() | st.integers() | st.text() | st.binary() | st.floats(allow_nan=False),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
)


@given(DATA)
def test_plain_data_and_its_identity(path, value):
    loaded = round_trip({"a": [value], "b": (shared := [value]), "c": {"k": shared}}, "a, b, c", path)

    assert loaded["a"] == loaded["b"] == [value]
    assert loaded["c"]["k"] is loaded["b"]


@given(
    st.sampled_from([torch.int64, torch.bfloat16, torch.bool, torch.complex64]), st.integers(0, 5), st.integers(1, 3)
)
def test_views_share_their_storage_again(path, dtype, start, step):
    base = torch.arange(24).to(dtype).view(4, 6)
    view = base.T[start::step].conj()

    loaded = round_trip({"base": base, "view": view}, "base, view", path)

    assert torch.equal(loaded["view"], view)
    loaded["base"].zero_()
    assert not loaded["view"].any()


@given(st.integers(1, 30_000), st.data())
def test_a_checksum_sees_any_write_or_swap_and_not_its_neighbours(size, data):
    raw = torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(size))
    first, second = (data.draw(st.integers(0, size - 1)) for _ in range(2))
    flipped, swapped = raw.clone(), raw.clone()
    flipped[first] ^= 1 << data.draw(st.integers(0, 7))
    swapped[[first, second]] = raw[[second, first]]

    original, *others = checksums([raw, flipped, swapped, raw.clone()])

    assert [each == original for each in others] == [False, torch.equal(swapped, raw), True]


@pytest.mark.filterwarnings("ignore")
def test_unusual_tensors(path):
    source = """
class Tagged(torch.Tensor): pass
tagged = torch.ones(2).as_subclass(Tagged)
tagged.tag = "mine"
eye = torch.eye(2)
odd = [eye.to_sparse(), eye.to_sparse_csr(), torch.quantize_per_tensor(eye, 0.5, 0, torch.quint8), eye.to("meta")]
lazy, normed = torch.nn.LazyLinear(2), torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))
lstm = torch.nn.LSTM(2, 2)
optimizer = torch.optim.SGD(lstm.parameters(), 1.0)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
"""
    namespace = namespace_of(source)

    loaded = round_trip(namespace, "tagged, odd, lazy, normed, lstm, schedule", path)

    coo, csr, quantized, meta = loaded["odd"]
    assert (type(loaded["tagged"]).__name__, loaded["tagged"].tag, meta.is_meta) == ("Tagged", "mine", True)
    assert all(torch.equal(each, torch.eye(2)) for each in (coo.to_dense(), csr.to_dense(), quantized.dequantize()))
    assert loaded["lazy"](torch.ones(3)).shape == (2,)
    assert torch.equal(loaded["normed"](torch.eye(2)), namespace["normed"](torch.eye(2)))
    assert torch.equal(loaded["lstm"](torch.eye(2))[0], namespace["lstm"](torch.eye(2))[0])
    loaded["optimizer"].step()
    loaded["schedule"].step()
    assert loaded["optimizer"].param_groups[0]["lr"] == 0.1


def test_looking_runs_none_of_the_users_code_and_consumes_nothing(path):
    source = """
import socket, threading
calls = []
class Touchy:
    def __getattr__(self, name): calls.append(name); raise AttributeError(name)
    def __getstate__(self): calls.append("state")
    def __reduce__(self): calls.append("reduce")
    def __len__(self): calls.append("len")
touchy = Touchy()
touchy.value = 1
stream = (n for n in range(3))
deep = []
for _ in range(5000):
    deep = [deep]
mixed = {"good": 1, "thread": threading.Thread(), "many": [touchy] * 100}
"""
    namespace = namespace_of(source)

    loaded = round_trip(namespace, "touchy, stream, deep, mixed", path)

    assert (namespace["calls"], list(namespace["stream"])) == ([], [0, 1, 2])
    assert (loaded["touchy"].value, loaded["mixed"]["good"]) == (1, 1)
    assert type(loaded["stream"]) is type(loaded["mixed"]["thread"]) is Missing


def test_large_data_is_read_late_and_is_missing_once_replaced(path):
    source = "import numpy\nkept, lost = [list(range(10**5)) for _ in 'ab']\narray = numpy.arange(10**6)\n"
    source += "class Node: pass\ntree = Node()\n"
    source += "tree.parts = [[0]] + [[[[] for _ in range(30)] for _ in range(30)] for _ in range(99)]"

    loaded = round_trip(namespace_of(source), "kept, lost, array, tree", path, meanwhile="lost = [0]\narray[0] = 7")

    assert (loaded["kept"][-1], loaded["array"][0], len(loaded["tree"].parts)) == (99_999, 7, 100)
    assert type(loaded["lost"]) is Missing


@given(st.integers(0, 2000))
def test_a_damaged_file_never_gives_wrong_values(path, position):
    round_trip({"x": torch.arange(50), "y": "text"}, "x, y", path)
    content = bytearray(path.read_bytes())
    content[position % len(content)] ^= 0xFF
    path.write_bytes(content)

    try:
        loaded = Loader([Archive(path)], {}).variables("reached")
    except StateError:
        return
    assert type(loaded["x"]) is Missing or loaded["x"].tolist() == list(range(50))
    assert type(loaded["y"]) is Missing or loaded["y"] == "text"


def test_the_oldest_state_is_pruned(tmp_path):
    for age, name in enumerate(["b.state", "new.state", "c.state", "d.state", "e.partial"]):
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (time.time() - 1000 * age,) * 2)

    state_files.prune(tmp_path / "new.state", 250)

    assert sorted(each.name for each in tmp_path.iterdir()) == ["b.state", "new.state"]


def test_an_object_with_many_attributes_keeps_them_beside_a_large_one(path):
    source = "import numpy, pandas\nclass Holder: pass\nholder = Holder()\nholder.large = numpy.ones(10**6)\n"
    source += (
        "vars(holder).update({f'a{n}': numpy.ones(10**4) for n in range(40)}, frame=pandas.DataFrame({'s': ['x']}))"
    )

    loaded = round_trip(namespace_of(source), "holder", path, meanwhile="holder.a0[0] = 5")

    assert (loaded["holder"].a0[0], len(loaded["holder"].large), loaded["holder"].frame.s[0]) == (1, 10**6, "x")


@pytest.mark.colab
def test_a_defaultdict_keeps_its_factory(path):
    loaded = round_trip(namespace_of("import collections\ncounts = collections.defaultdict(int, a=2)"), "counts", path)

    assert (loaded["counts"]["a"], loaded["counts"]["new"]) == (2, 0)
