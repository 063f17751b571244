"""What cudadoc knows of Lightning: its steps, and how to train on."""

from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch

from ..objects import peek
from .protocol import Adapter

_STAGES = {"training_step": "train", "validation_step": "validate", "test_step": "test", "predict_step": "predict"}
_TRAINER_MODULES = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


class StrategyAdapter(Adapter):
    step_methods = tuple(_STAGES)

    def repeat_step(self, method: str, args: list[Any], kwargs: dict[str, Any], batch: Any) -> None:
        """Takes the step after moving the model back to its device and its stage, which it left at the exception."""
        strategy, module = self.value, self.value.lightning_module
        strategy.model_to_device()
        module.log = module.log_dict = lambda *_, **__: None
        module.trainer.state.stage = _STAGES[method]
        if batch is not None:
            batch = module._on_before_batch_transfer(strategy.precision_plugin.convert_input(batch))
            args[0] = strategy.batch_to_device(batch)
        with torch.set_grad_enabled(method == "training_step"):
            getattr(strategy, method)(*args, **kwargs)


def how_to_resume_fit(frames: Iterable[FrameType]) -> str | None:
    """Returns a note on keeping the optimizer's state, if these frames are inside `Trainer.fit`."""
    fits = (frame for frame in frames if frame.f_code.co_name == "fit")
    if not any(frame.f_globals.get("__name__") in _TRAINER_MODULES for frame in fits):
        return None
    return (
        "Lightning makes a new optimizer at each fit(). To keep this one's state too, run "
        'trainer.save_checkpoint("stopped.ckpt") and pass ckpt_path="stopped.ckpt" to fit().'
    )


def _is(value: object, *names: str) -> bool:
    return peek.inherits(value, "lightning", *names) or peek.inherits(value, "pytorch_lightning", *names)


def link_to_trainer(value: object) -> str | None:
    """Names the attribute by which a module or a data module knows its last Trainer. `fit` sets it anew."""
    return "_trainer" if _is(value, "LightningModule") else "trainer" if _is(value, "LightningDataModule") else None
