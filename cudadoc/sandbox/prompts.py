"""Keeps a replay from waiting for someone to type."""

import builtins
import getpass
import os
import sys
from typing import Any

from ..support.imports import when_imported
from . import real
from .patching import like_builtin, replace_everywhere
from .refusals import INPUT, Refusals


def install(refusals: Refusals) -> None:
    def refuse_input(prompt: object = "") -> str:
        raise refusals.refuse(INPUT, str(prompt).strip() or "input()")

    def refuse_password(prompt: object = "Password: ", *_: Any, **__: Any) -> str:
        return refuse_input(prompt)

    def carry_on(*_: Any, **__: Any) -> None:
        """Stands in for a debugger."""

    replace_everywhere(
        [(builtins.input, like_builtin(builtins.input, refuse_input)), (getpass.getpass, refuse_password)]
    )
    sys.stdin = real.open_file(os.devnull)  # descriptor 0 is left alone: it may be the pipe to the parent
    sys.breakpointhook = carry_on
    for debugger in ("pdb", "ipdb", "IPython.core.debugger"):
        when_imported(debugger, lambda module: setattr(module, "set_trace", carry_on))
