"""The environment variables that make libraries behave in a replay."""

import os
import tempfile
from collections.abc import Collection
from pathlib import Path

NOTEBOOK_TMPDIR = "CUDADOC_NOTEBOOK_TMPDIR"


def environment(scratch: Path, allow: Collection[str] = ()) -> dict[str, str]:
    """Returns the variables to add to the worker's environment, and makes the temporary folder that they name."""
    if unknown := sorted(set(allow) - {"network", "programs"}):
        raise ValueError(f"A replay can be allowed 'network' and 'programs', not {unknown[0]!r}.")
    temporary = scratch.resolve() / "tmp"
    temporary.mkdir(exist_ok=True)
    variables = {
        NOTEBOOK_TMPDIR: os.environ.get(NOTEBOOK_TMPDIR) or tempfile.gettempdir(),
        **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(temporary)),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONBREAKPOINT": "0",
        "MPLBACKEND": "agg",
        # Trackers stay off even with the network allowed: a replay is not an experiment. WANDB_DISABLED and its
        # kin are avoided, because with them a Trainer that names the tracker in report_to refuses to start.
        "WANDB_MODE": "disabled",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_TRACKING_URI": (temporary / "cudadoc-mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_RUN_ID": "",
        "COMET_START_ONLINE": "0",
        "COMET_AUTO_LOG_DISABLE": "1",
        "COMET_OFFLINE_DIRECTORY": str(temporary),
        "NEPTUNE_MODE": "debug",
        "CLEARML_OFFLINE_MODE": "1",
        "SWANLAB_MODE": "disabled",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        # These downloaders write from native code, past the overlay.
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_ENABLE_HF_TRANSFER": "0",
    }
    if "network" not in allow:
        # Told that they are offline, these use their caches at once instead of retrying.
        offline = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_EVALUATE_OFFLINE", "TRANSFORMERS_OFFLINE")
        variables |= dict.fromkeys((*offline, "YOLO_OFFLINE", "NO_ALBUMENTATIONS_UPDATE"), "1")
    if "programs" not in allow:
        variables["GIT_PYTHON_REFRESH"] = "quiet"  # otherwise `import git` fails when it cannot run git
        variables["JOBLIB_MULTIPROCESSING"] = "0"  # joblib's workers are new interpreters; this runs jobs in turn
    return variables
