"""Gives the overlay's paths to libraries that open files from native code, as each is imported.

numpy, pandas, PIL and matplotlib need nothing here: they open their files through Python.
"""

import functools
import inspect
import os
from collections.abc import Callable
from stat import S_ISREG
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit

from ..support.imports import when_imported
from . import real
from .overlay import Overlay
from .patching import Function, like_builtin, replace_everywhere, stand_in_class
from .refusals import WRITE

READ, REPLACE, UPDATE = "read", "replace", "update"


class Opens(NamedTuple):
    """A callable that opens a path, and how."""

    name: str  # within its module
    position: int  # counting `self`
    keyword: str
    use: str | Callable[[tuple[Any, ...], dict[str, Any]], str]


def _by_mode(position: int) -> Callable[[tuple[Any, ...], dict[str, Any]], str]:
    def use(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        mode = args[position] if len(args) > position else kwargs.get("mode")
        return READ if mode in (None, "r", "rb") else REPLACE if mode in ("w", "wb") else UPDATE

    return use


def _by_sharing(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    return UPDATE if (args[1] if len(args) > 1 else kwargs.get("shared")) else READ


_LIBRARIES = {
    "torch": [
        Opens("_C.PyTorchFileWriter.__init__", 1, "", REPLACE),
        Opens("_C.PyTorchFileReader.__init__", 1, "", READ),
        Opens("_C.ScriptModule.save", 1, "filename", REPLACE),
        Opens("_C.ScriptModule._save_for_mobile", 1, "filename", REPLACE),
        Opens("_C.ScriptFunction.save", 1, "filename", REPLACE),
        Opens("_C.import_ir_module", 1, "", READ),
        Opens("UntypedStorage.from_file", 0, "filename", _by_sharing),
        Opens("from_file", 0, "filename", _by_sharing),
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
    "soundfile": [Opens("SoundFile.__init__", 1, "file", _by_mode(2))],
    "h5py": [Opens("File.__init__", 1, "name", _by_mode(2))],
    "cv2": [
        Opens("imwrite", 0, "filename", REPLACE),
        Opens("imread", 0, "filename", READ),
        Opens("VideoWriter", 0, "filename", REPLACE),
        Opens("VideoCapture", 0, "filename", READ),
    ],
    "pyarrow": [
        Opens("OSFile", 0, "path", _by_mode(1)),
        Opens("memory_map", 0, "path", _by_mode(1)),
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
}


def install(overlay: Overlay, native_writes_denied: bool) -> None:
    for module, openers in _LIBRARIES.items():
        for opens in openers:
            when_imported(module, functools.partial(_patch, overlay, opens))
    when_imported("_sqlite3", functools.partial(_patch_sqlite, overlay, native_writes_denied))
    when_imported("lmdb", functools.partial(_patch_lmdb, overlay))
    when_imported("mlflow", _keep_mlflow_local)


def _redirect(overlay: Overlay, path: Any, use: str) -> Any:
    if not isinstance(path, str | os.PathLike) or "://" in os.fsdecode(path):
        return path
    try:
        if use != READ:
            return overlay.writable(path, keep=use == UPDATE)
        node = overlay.find(path)
        if node.lower == node.path and not node.upper and node.path == os.path.join(real.getcwd(), path):
            return path
        return node.lower or node.place
    except (FileNotFoundError, NotADirectoryError):
        # The library gets a path that is missing too, and so fails in its own way, which the cell may expect.
        missing = os.path.join(overlay.scratch, "missing", os.path.basename(os.fsdecode(path)))
        return missing if real.mode_of(os.fsdecode(path)) or use != READ else path


def _patch(overlay: Overlay, opens: Opens, module: ModuleType) -> None:
    *owners, name = opens.name.split(".")
    try:
        owner: Any = functools.reduce(getattr, owners, module)
        original = getattr(owner, name)
    except AttributeError:
        return  # not in this version

    def call(*args: Any, **kwargs: Any) -> Any:
        use = opens.use if isinstance(opens.use, str) else opens.use(args, kwargs)
        if len(args) > (at := opens.position):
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
    try:
        setattr(owner, name, replacement)
    except TypeError:
        return  # the class is immutable in this version


def _patch_sqlite(overlay: Overlay, native_writes_denied: bool, module: ModuleType) -> None:
    original: Function = module.connect

    def check_attachment(action: int, file: str | None, *_: object) -> int:
        """ATTACH and VACUUM INTO name a file inside SQL text, where it cannot be redirected."""
        if action == module.SQLITE_ATTACH and file not in ("", ":memory:") and not overlay.in_scratch(file or ""):
            overlay.refusals.refuse(WRITE, file or "an attached database")
            return int(module.SQLITE_DENY)
        return int(module.SQLITE_OK)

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

    replace_everywhere([(original, like_builtin(original, connect))])


def _database(overlay: Overlay, path: str, read_only: bool) -> str:
    if path in ("", ":memory:"):
        return path
    try:
        node = overlay.find(path)
    except OSError:
        return str(_redirect(overlay, path, UPDATE))
    if not S_ISREG(node.mode):
        return str(_redirect(overlay, path, UPDATE))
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
    """Opens a database by its data file, and without the lock file to which even a reader writes."""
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


def _keep_mlflow_local(mlflow: ModuleType) -> None:
    """A cell's own `set_tracking_uri` would override the environment variable."""
    vars(mlflow)["set_tracking_uri"] = lambda uri: None
