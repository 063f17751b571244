"""`cudadoc enable` and `cudadoc disable`: a start-up file in the user's IPython profile.

A file of its own leaves the rest of the configuration untouched. An entry in `InteractiveShellApp.extensions` would
not: it has to share a list with the user's, and it warns in every environment that lacks cudadoc.
"""

from __future__ import annotations

import sys
from pathlib import Path

_STARTUP = """\
# Written by `cudadoc enable`, and removed by `cudadoc disable`. It does nothing where cudadoc is not installed.
if getattr(__import__("importlib.util").util.find_spec("cudadoc"), "origin", None):
    __import__("cudadoc.notebook.extension").notebook.extension.load_at_startup(get_ipython())
"""


def enable() -> int:
    try:
        (path := _startup_file()).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(_STARTUP, encoding="utf-8")
    except OSError as error:
        return _failed("enable", error)
    print(f"cudadoc will load in every kernel that you start from now on, where it is installed ({path}).")
    print("`cudadoc disable` undoes this.")
    return 0


def disable() -> int:
    try:
        _startup_file().unlink()
    except FileNotFoundError:
        print("cudadoc was not enabled.")
    except OSError as error:
        return _failed("disable", error)
    else:
        print("cudadoc will no longer load by itself. Kernels that are running keep it until they restart.")
    return 0


def _startup_file() -> Path:
    from IPython.paths import get_ipython_dir

    # The name sorts first, so that the user's own start-up files can set options or import torch.
    return Path(get_ipython_dir(), "profile_default", "startup", "00-cudadoc.py")


def _failed(action: str, error: OSError) -> int:
    print(f"cudadoc: cannot {action}: {error}", file=sys.stderr)
    return 2
