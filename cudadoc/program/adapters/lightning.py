"""What cudadoc knows of Lightning: its steps, and how it tears a run down."""

import contextlib
import functools
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ...support import torch_internals
from ..objects import peek
from .protocol import Adapter

PACKAGES = ("lightning", "pytorch_lightning")
_STAGES = {"training_step": "train", "validation_step": "validate", "test_step": "test", "predict_step": "predict"}
_TRAINER_MODULES = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


class StrategyAdapter(Adapter):
    step_methods = (*_STAGES, "backward")

    def repeat_step(self, method: str, args: list[Any], kwargs: dict[str, Any], batch: Any) -> Any:
        """Takes the step after moving the model back to its device and its stage, which it left at the exception."""
        strategy, module = self.value, self.value.lightning_module
        if method == "backward":  # its training step has returned, so only a batch that was read again can repeat it
            loop = module.trainer.fit_loop.epoch_loop
            output = self.repeat_step(
                "training_step", [*loop._build_kwargs({}, batch, loop.batch_idx).values()], {}, batch
            )
            return strategy.backward(output if isinstance(output, Tensor) else output["loss"], *args[1:], **kwargs)
        strategy.model_to_device()
        module.log = module.log_dict = lambda *_, **__: None
        module.trainer.state.stage = _STAGES[method]
        if batch is not None:
            batch = module._on_before_batch_transfer(strategy.precision_plugin.convert_input(batch))
            args[0] = strategy.batch_to_device(batch)
        with torch.set_grad_enabled(method == "training_step"):
            return getattr(strategy, method)(*args, **kwargs)


class TrainerAdapter(Adapter):
    def hurry(self, is_validated: bool, is_repeating: bool) -> None:
        trainer = self.value
        if trainer.training:
            trainer.fit_loop.max_epochs = trainer.current_epoch + 1
        if trainer.training and not is_validated:
            trainer.check_val_every_n_epoch = trainer.val_check_batch = 1

    def show_progress_again(self) -> list[Any]:
        callback = self.value.progress_bar_callback
        if progress := peek.attribute(callback, "progress"):
            progress.live.ipy_widget = None  # Rich then shows a new one
        return [each for each in peek.attributes(callback).values() if not peek.attribute(each, "disable")]


class Run:
    """A Trainer's run at a stop, before Lightning tears it down. It keeps the loaders' iterators, and no weights.

    The teardown assigns new values and changes none in place, so the attributes of each part are enough to undo it.
    """

    def __init__(self, trainer: Any, blocks: list[Any]) -> None:
        self._trainer, self._model, active = trainer, trainer.lightning_module, trainer._active_loop
        epoch_loop = trainer.fit_loop.epoch_loop
        loops = [trainer.fit_loop, epoch_loop, epoch_loop.val_loop, active]
        fetchers, combined = _parts(loops, "_data_fetcher"), _parts(loops, "_combined_loader")
        loaders = [loader for each in combined for loader in each.flattened if peek.is_a(loader, DataLoader)]
        logged = [metric for results in _parts(loops, "_results") for metric in results.values()]
        parts = [trainer.state, trainer._logger_connector, *loops, *fetchers, *combined, *loaders, *logged]
        self._saved = [(vars(part), dict(vars(part))) for part in (*parts, *_parts(combined, "_iterator"))]
        for state in (each for it in trainer.optimizers for each in it.state.values() if peek.is_a(each, dict)):
            self._saved.append((state, {key: it for key, it in state.items() if peek.is_a(it, Tensor) and it.is_cpu}))
        self._devices = {each.device for each in (*self._model.parameters(), *self._model.buffers())}
        persistent = _parts(loaders, torch_internals.PERSISTENT_ITERATOR)  # the teardown would end their workers
        self._releases = [weakref.finalize(self, torch_internals.keep_workers(each)) for each in persistent]
        self._stopped_at = time.monotonic()
        self.isolate_again = None  # the sanity check ends by putting the random streams back
        for frame in filter(None, (getattr(peek.attribute(each, "gen"), "gi_frame", None) for each in blocks)):
            put_back = _module_of(trainer, "utilities.seed")._set_rng_states
            self.isolate_again = functools.partial(_isolated, frame.f_locals["states"], put_back)

    def obstacle(self) -> str | None:
        """Says why the teardown cannot be undone, or the run cannot go on after it."""
        trainer = self._trainer
        if peek.class_name(trainer.strategy) != "SingleDeviceStrategy" or self._devices - {
            trainer.strategy.root_device
        }:
            return "a Lightning run can go on only if all of it is on a single device"
        if told := next(filter(_acts_on_exception, (*trainer.callbacks, trainer.datamodule)), None):
            return f"`{peek.class_name(told)}.on_exception` has already run"
        if self._model._param_requires_grad_state:
            return "the stop came after `toggle_optimizer`, so the other weights would stay frozen"
        return None

    def undo_teardown(self) -> None:
        trainer, strategy = self._trainer, self._trainer.strategy
        strategy.model_to_device()
        _module_of(trainer, "strategies.strategy")._optimizers_to_device(strategy.optimizers, strategy.root_device)
        for attributes, saved in self._saved:
            attributes.update(saved)
        for release in self._releases:
            release()
        for timer in (each for each in trainer.callbacks if is_a(each, "Timer")):
            timer._offset -= time.monotonic() - self._stopped_at  # the wait does not count towards `max_time`
        trainer._signal_connector.register_signal_handlers()
        if progress := peek.attribute(bar := trainer.progress_bar_callback, "progress"):  # Rich's
            progress.start()
            bar._progress_stopped = False


def run_in(frame: FrameType, blocks: list[Any]) -> Run | None:
    """Returns the run that a frame is in the middle of, if it is the frame by which Lightning 2 begins one."""
    if frame.f_code.co_name != "_run_stage" or frame.f_globals.get("__name__") not in _TRAINER_MODULES:
        return None
    trainer = frame.f_locals["self"]
    return Run(trainer, blocks) if _module_of(trainer, "").__version__.startswith("2.") else None


def mark_of_last_run(value: Any) -> object:
    """Returns an object that is replaced when a Trainer runs again, or a module runs in another Trainer."""
    if is_a(value, "Trainer"):
        return peek.attribute(peek.attribute(value, "_signal_connector"), "_original_handlers")
    return peek.attribute(value, "_trainer") if is_a(value, "LightningModule") else None


@contextlib.contextmanager
def _isolated(states: object, put_back: Callable[[object], None]) -> Iterator[None]:
    yield
    put_back(states)


def _acts_on_exception(value: object) -> bool:
    owner = next((name for _, name, members in peek.lineage(type(value)) if "on_exception" in members), None)
    if owner == "ModelCheckpoint":
        return bool(peek.attribute(value, "save_on_exception"))
    return owner not in (None, "Callback", "LightningDataModule", "RichProgressBar")


def _parts(owners: list[Any], name: str) -> list[Any]:
    return [part for owner in owners if (part := peek.attributes(owner).get(name)) is not None]


def _module_of(trainer: object, name: str) -> Any:
    package = "lightning.pytorch" if peek.inherits(trainer, "lightning", "Trainer") else "pytorch_lightning"
    return sys.modules[f"{package}.{name}".rstrip(".")]


def is_a(value: object, *names: str) -> bool:
    return any(peek.inherits(value, package, *names) for package in PACKAGES)


def link_to_trainer(value: object) -> str | None:
    """Names the attribute by which a module or a data module knows its last Trainer. `fit` sets it anew."""
    return "_trainer" if is_a(value, "LightningModule") else "trainer" if is_a(value, "LightningDataModule") else None
