"""The libraries whose training loops take each step through one method."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ..program.adapters import fastai, lightning, transformers


class StepLibrary(NamedTuple):
    is_step: Callable[[object, str], bool]  # given a frame's `self`, and its function's name
    repeat_step: Callable[[Any, str, list[Any], dict[str, Any], Any], None]  # and its arguments, and a batch or None


LIBRARIES = {
    "fastai": StepLibrary(fastai.is_learner_step, fastai.repeat_learner_step),
    "lightning": StepLibrary(lightning.is_strategy_step, lightning.repeat_strategy_step),
    "transformers": StepLibrary(transformers.is_trainer_step, transformers.repeat_trainer_step),
}
