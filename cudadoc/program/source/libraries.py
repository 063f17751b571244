"""Tells a library's files from the user's own, wherever the library was installed."""

import functools
import os
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import PurePath

OWN_FOLDER = str(PurePath(os.path.abspath(__file__)).parents[2]) + os.sep
_SYSTEM_FOLDERS = (OWN_FOLDER, os.path.dirname(os.__file__) + os.sep, sysconfig.get_path("scripts") + os.sep)
# People unpack these without pip, on Drive or in a Kaggle dataset. The last holds the code of models from the Hub.
_KNOWN_PACKAGES = {
    *("accelerate", "albumentations", "datasets", "detectron2", "diffusers", "efficientnet_pytorch", "fastai"),
    *("lightning", "peft", "pytorch_lightning", "segmentation_models_pytorch", "sentence_transformers", "timm"),
    *("torch", "torch_geometric", "torchaudio", "torchmetrics", "torchvision", "transformers", "trl", "ultralytics"),
    "transformers_modules",
}


def holds(path: str) -> bool:
    """Says whether Python or an installer put this file there. An editable install's files are the user's."""
    if path.startswith(_SYSTEM_FOLDERS) or "site-packages" in path or "dist-packages" in path:
        return True
    file = PurePath(os.path.abspath(path))
    if _is_unsloths(file.parent):
        return True
    folders = {PurePath(os.path.abspath(entry)) for entry in sys.path if isinstance(entry, str)}
    return any(file.relative_to(folder).parts[0] in _installed_in(folder) for folder in folders & set(file.parents))


def owns(module: str) -> bool:
    """Says whether a module belongs to a library. Libraries also generate modules into temporary folders."""
    package = module.partition(".")[0]
    imported = sys.modules.get(package)
    if package == "__main__" or imported is None:
        return package == "transformers_modules"
    own = getattr(imported, "__dict__", {})
    if package in _KNOWN_PACKAGES and "__path__" in own and ("__version__" in own or package == "transformers_modules"):
        return True  # a user's own datasets.py, or datasets folder, has no version
    return bool(own.get("__file__")) and holds(own["__file__"])


def _is_unsloths(folder: PurePath) -> bool:
    """Says whether unsloth generates its models and trainers here: where it is told to, or in the temporary folder."""
    if "unsloth_compiled_cache" in folder.parts:
        return True
    chosen = getattr(sys.modules.get("unsloth_zoo.compiler"), "UNSLOTH_COMPILE_LOCATION", None)
    chosen = chosen or os.environ.get("UNSLOTH_COMPILE_LOCATION")
    if not chosen or os.path.abspath(chosen) == os.getcwd():  # the user's own files lie there too
        return False
    return folder in (PurePath(os.path.abspath(chosen)), PurePath(tempfile.gettempdir(), os.path.basename(chosen)))


@functools.lru_cache(maxsize=64)
def _installed_in(folder: PurePath) -> frozenset[str]:
    """Returns the top-level names that `pip install --target` wrote into a folder."""
    records = (distribution.read_text("RECORD") or "" for distribution in metadata.distributions(path=[str(folder)]))
    return frozenset(line.partition(",")[0].partition("/")[0] for record in records for line in record.splitlines())
