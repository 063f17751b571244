"""Gives the overlay's paths to libraries that open files from native code, as each is imported.

numpy, pandas, PIL and matplotlib need nothing here: they open their files through Python.
"""

import contextlib
import functools
import inspect
import os
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit

from wrapt import when_imported

from .overlay import Overlay, mode_of
from .patching import Replacements, like_builtin, real, stand_in_class
from .refusals import WRITE, refuse

READ, REPLACE, UPDATE, START_IN = "read", "replace", "update", "start in"
BY_MODE, BY_SHARING = "mode", "shared"  # the argument of this name, which follows the path, says how it is used
_USE_BY_ARGUMENT = {None: READ, False: READ, "r": READ, "rb": READ, "w": REPLACE, "wb": REPLACE}


class Opens(NamedTuple):
    """A callable that opens a path, and how."""

    name: str  # within its module
    position: int  # of the path, counting `self`
    keyword: str
    use: str


_LIBRARIES = {
    "torch": [
        Opens("_C.PyTorchFileWriter.__init__", 1, "", REPLACE),
        Opens("_C.PyTorchFileReader.__init__", 1, "", READ),
        Opens("_C.ScriptModule.save", 1, "filename", REPLACE),
        Opens("_C.ScriptModule._save_for_mobile", 1, "filename", REPLACE),
        Opens("_C.ScriptFunction.save", 1, "filename", REPLACE),
        Opens("_C.import_ir_module", 1, "", READ),
        Opens("UntypedStorage.from_file", 0, "filename", BY_SHARING),
        Opens("from_file", 0, "filename", BY_SHARING),
        Opens("_C._autograd._ProfilerResult.save", 1, "", REPLACE),
    ],
    "safetensors._safetensors_rust": [
        Opens("serialize_file", 1, "filename", REPLACE),
        Opens("safe_open", 0, "filename", READ),
    ],
    "tokenizers": [
        Opens("Tokenizer.save", 1, "path", REPLACE),
        Opens("Tokenizer.from_file", 0, "path", READ),
        Opens("models.Model.save", 1, "folder", REPLACE),
    ],
    "soundfile": [Opens("SoundFile.__init__", 1, "file", BY_MODE)],
    "h5py": [Opens("File.__init__", 1, "name", BY_MODE)],
    "cv2": [
        Opens("imwrite", 0, "filename", REPLACE),
        Opens("imread", 0, "filename", READ),
        Opens("VideoWriter", 0, "filename", REPLACE),
        Opens("VideoCapture", 0, "filename", READ),
    ],
    "pyarrow": [
        Opens("OSFile", 0, "path", BY_MODE),
        Opens("memory_map", 0, "path", BY_MODE),
        Opens("output_stream", 0, "source", REPLACE),
        Opens("input_stream", 0, "source", READ),
    ],
    "pyarrow.ipc": [
        Opens("RecordBatchFileWriter.__init__", 1, "sink", REPLACE),
        Opens("RecordBatchStreamWriter.__init__", 1, "sink", REPLACE),
        Opens("RecordBatchFileReader.__init__", 1, "source", READ),
        Opens("RecordBatchStreamReader.__init__", 1, "source", READ),
    ],
    "pyarrow.parquet.core": [
        Opens("ParquetWriter.__init__", 1, "where", REPLACE),
        Opens("ParquetFile.__init__", 1, "source", READ),
        Opens("read_table", 0, "source", READ),
    ],
    "pyarrow.feather": [Opens("write_feather", 1, "dest", REPLACE), Opens("read_table", 0, "source", READ)],
    "pyarrow.csv": [Opens("write_csv", 1, "output_file", REPLACE), Opens("read_csv", 0, "input_file", READ)],
    "subprocess": [Opens("Popen.__init__", 10, "cwd", START_IN)],
}


def install(overlay: Overlay, native_writes_denied: bool) -> Replacements:
    """Has each library patched when it is imported. Returns the replacement for sqlite, which has several names."""
    for module, openers in _LIBRARIES.items():
        for opens in openers:
            when_imported(module)(functools.partial(_patch, overlay, opens))
    when_imported("lmdb")(functools.partial(_patch_lmdb, overlay))
    try:
        import _sqlite3
    except ImportError:  # this Python was built without it
        return []
    return [(_sqlite3.connect, _redirected_connect(overlay, _sqlite3, native_writes_denied))]


def _redirect(overlay: Overlay, path: Any, use: str) -> Any:
    """Returns what to give a library in place of `path`, which may also be a URL or an open file."""
    if not isinstance(path, str | os.PathLike) or "://" in os.fsdecode(path):
        return path
    try:
        if use == START_IN:
            return overlay.working_folder(path)
        if use != READ:
            return overlay.writable(path, keep=use == UPDATE)
        node = overlay.find(path)
        if node.lower == node.path and not node.upper and node.path == os.path.join(real.getcwd(), path):
            return path
        return node.lower or node.place
    except (FileNotFoundError, NotADirectoryError):
        # The library gets a path that is missing too, and so fails in its own way, which the cell may expect.
        missing = os.path.join(overlay.scratch, "missing", os.path.basename(os.fsdecode(path)))
        return missing if mode_of(os.fsdecode(path)) or use in (REPLACE, UPDATE) else path


def _patch(overlay: Overlay, opens: Opens, module: ModuleType) -> None:
    """Replaces a library's callable with one that redirects its path."""
    *owners, name = opens.name.split(".")
    try:
        owner: Any = functools.reduce(getattr, owners, module)
        original = getattr(owner, name)
    except AttributeError:
        return  # not in this version

    def call(*args: Any, **kwargs: Any) -> Any:
        use, at = opens.use, opens.position
        if use in (BY_MODE, BY_SHARING):
            use = _USE_BY_ARGUMENT.get(args[at + 1] if len(args) > at + 1 else kwargs.get(use), UPDATE)
        if len(args) > at:
            args = (*args[:at], _redirect(overlay, args[at], use), *args[at + 1 :])
        elif opens.keyword in kwargs:
            kwargs[opens.keyword] = _redirect(overlay, kwargs[opens.keyword], use)
        return original(*args, **kwargs)

    replacement: Any
    if isinstance(original, type):
        replacement = stand_in_class(original, __new__=lambda _, *args, **kwargs: call(*args, **kwargs))
    elif isinstance(inspect.getattr_static(owner, name, None), staticmethod):
        replacement = like_builtin(original, call)
    else:
        replacement = functools.wraps(original)(call)
    with contextlib.suppress(TypeError):  # the class is immutable in this version
        setattr(owner, name, replacement)


def _redirected_connect(overlay: Overlay, sqlite: ModuleType, native_writes_denied: bool) -> Any:
    original = sqlite.connect

    def check_attachment(action: int, file: str | None, *_: object) -> int:
        """Refuses ATTACH and VACUUM INTO, which name a file inside SQL text, where it cannot be redirected."""
        if action == sqlite.SQLITE_ATTACH and file not in ("", ":memory:") and not overlay.in_scratch(file or ""):
            refuse(WRITE, file or "an attached database")
            return int(sqlite.SQLITE_DENY)
        return int(sqlite.SQLITE_OK)

    def connect(database: Any, *args: Any, **kwargs: Any) -> Any:
        name = os.fsdecode(database)
        if name.startswith("file:") and (kwargs.get("uri") or args[6:7] == (True,)):
            address = urlsplit(name)
            mode = parse_qs(address.query).get("mode", [""])[-1]
            if mode != "memory":
                name = f"file:{quote(_database(overlay, unquote(address.path), mode == 'ro'))}?{address.query}"
        else:
            name = _database(overlay, name, False)
        connection = original(name, *args, **kwargs)
        if not native_writes_denied:
            connection.set_authorizer(check_attachment)
        return connection

    return connect


def _database(overlay: Overlay, path: str, read_only: bool) -> str:
    """Returns the place at which sqlite may open a database: the user's file if it will write nothing, else a copy."""
    if path in ("", ":memory:"):
        return path
    if not os.path.isfile(path):
        return str(_redirect(overlay, path, UPDATE))
    node = overlay.find(path)
    if read_only:
        with real.open_file(node.place, "rb") as database:
            if database.read(19)[18:] != b"\2":  # even a reader writes beside a database with a write-ahead log
                return node.place
    if not node.upper:
        for suffix in ("-wal", "-journal"):  # they hold transactions that the main file lacks
            if (companion := overlay.find(node.path + suffix)).mode:
                overlay.own(companion)
    return overlay.own(node)


def _patch_lmdb(overlay: Overlay, lmdb: ModuleType) -> None:
    """Makes lmdb open a database by its data file, and without the lock file to which even a reader writes."""
    original = lmdb.Environment

    def open_database(_: type, path: Any, *args: Any, subdir: bool = True, **kwargs: Any) -> Any:
        data, reads = os.fsdecode(path), kwargs.get("readonly")
        if subdir:
            if not reads and not os.path.exists(data):
                os.mkdir(data)
            data = os.path.join(data, "data.mdb")
        data = _redirect(overlay, data, READ if reads else UPDATE)
        return original(data, *args, **kwargs | {"subdir": False, "lock": False})

    vars(lmdb).update(dict.fromkeys(("open", "Environment"), stand_in_class(original, __new__=open_database)))
