"""Tries fixes, inside the worker. Each runs in a fork, so that the variables are loaded only once."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from typing import Any, NoReturn
from unittest import mock

import torch

from ...explain.fix import Fix, Trial
from ...explain.samples.targets import splits
from ...program.source.cell import Cell
from ...program.source.nodes import variable_of
from ...sandbox import forked
from ...sandbox.patching import real
from ...snapshot import randomness
from ...snapshot.missing import Missing
from ...support import children, faults, torch_internals
from ..job import SPLITS, STEPPED, FixTarget, Message, Outcome, own_fault, raised
from . import cpu_cuda, user_code
from .attempt import Attempt, listed
from .checks.models import ModelCheck
from .checks.splits import SplitCheck
from .checks.step import StepCheck
from .cpu_cuda import redirect
from .dry.first_steps import FirstSteps

_NEEDS_GPU = re.compile(r"(?i)cuda|triton|nccl|'CPU' backend|not implemented for '")
_PASSED, _NOT_PASSED = 100, 101  # a fork's exit status, once it has sent its trial


class FixAttempt(Attempt):
    """Sends a trial for each fix. It ends early where it cannot undo one, and the kernel then starts another worker."""

    def run(self) -> None:
        target, finding = self._job.target, self._job.expected
        assert isinstance(target, FixTarget) and finding
        self._target, self._finding, self._threads = target, finding, torch.get_num_threads()
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        self._prepare()
        torch.set_num_threads(1)  # the notebook's settings may have asked for more
        assert self._loader
        if zeros := [name for name, _ in self._loader.stand_ins.values() if name in target.names]:
            return self._send(Message(outcome=Outcome("failed", f"There was no room to copy {listed(zeros)}.")))
        named = {variable_of(split.name) for split in target.counts if split.name}
        if target.dry_cell and named & target.dry_cell.usage.may_bind:
            self._splits = self._splits_made_by(target.dry_cell)
        else:
            self._splits = SplitCheck(self._namespace, finding, self._loaded[SPLITS], target.counts)
        self._models = ModelCheck(self._namespace, finding, self._loaded.get(STEPPED, []))
        self._try_all()
        return self._send(Message(outcome=Outcome("not_reproduced")))

    def _load(self) -> dict[str, Any]:
        """Reads the saved variables afresh, and binds them."""
        values = super()._load()
        assert self._loader
        self._loaded = self._loader.variables("others") | self._loaded  # a restore would bring these too
        self._namespace.update(self._loaded)
        return values

    def _splits_made_by(self, cell: Cell) -> SplitCheck:
        """Reads the splits that a dry run's cell has made by its first batch, and then loads the variables afresh."""
        drawing = mock.patch.object(torch_internals.DataLoaderIterator, "__next__", side_effect=SystemExit)
        with faults.may_fail("running a cell up to its first batch"), contextlib.suppress(SystemExit), drawing:
            user_code.run_cell(cell, self._namespace)
        sources = splits([], self._namespace, self._finding.origin, cell)
        found = SplitCheck(self._namespace, self._finding, sources, self._target.counts)
        for name in cell.usage.may_bind:
            self._namespace.pop(name, None)
        self._load()
        return found

    def _try_all(self) -> None:
        files = set(self._files())
        for candidates in self._target.fixes:
            for fix in candidates:
                if not forked.AVAILABLE or not (child := forked.fork()):
                    self._try(fix)
                status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
                if status not in (_PASSED, _NOT_PASSED):
                    trial = Trial("not_run", f"Its process {children.how_it_ended(status)}.")
                    self._send(Message(tried=fix.key, trial=trial))
                if set(self._files()) != files:
                    return
                if status == _PASSED:
                    break

    def _files(self, folder: str = "") -> Iterator[tuple[str, int]]:
        """Yields all that has been written in place of the user's files, with the time of its last change."""
        for entry in real.scandir(folder or self._scratch):
            if entry.is_dir(follow_symlinks=False):
                yield from self._files(entry.path)
            if folder and not (entry.name.startswith(("pymp-", "torchinductor_")) and entry.is_dir()):
                yield entry.path, entry.stat(follow_symlinks=False).st_mtime_ns

    def _try(self, fix: Fix) -> NoReturn:
        """Runs the fix's cells as the user would, and ends the process with the result."""
        if forked.AVAILABLE:
            children.end_with(os.getppid())
        torch.set_num_threads(self._threads)
        self._splits.add_columns(fix.promise.columns)
        step = StepCheck(self._finding, fix.promise, self._splits, self._target)
        step.on_end = functools.partial(self._end, fix, step)
        step.on_backward = functools.partial(self._models.note_rows, fix.promise)
        self._end(fix, step, self._run_cells(fix, step))

    def _run_cells(self, fix: Fix, step: StepCheck) -> Trial:
        cpu_cuda.set_switches(self._job.switches)
        randomness.apply(self._target.random_state, redirect.generator)
        redirect.drew = False
        try:
            with step:
                for cell in fix.cells:
                    if fix.keeps_learning:  # the user's run will not draw the same numbers again either
                        cell.random_state = None
                    if cell is fix.cells[-1]:
                        self._splits.are_drawn_anew = redirect.drew and not fix.keeps_learning
                        step.begin()
                    if cell is fix.cells[-1] and self._target.dry_cell:  # as in the dry run itself
                        step.steps = FirstSteps(self._namespace, {}, lambda: step.on_end(step.at_end_of_cell()))
                    user_code.run_cell(cell, self._namespace)
        except BaseException as error:
            faults.note("the tried cells", error)
            return self._raised(error, fix, step)
        return step.at_end_of_cell()

    def _raised(self, error: BaseException, fix: Fix, step: StepCheck) -> Trial:
        """Judges an exception. It fails the fix unless the sandbox, the CPU or the saved state may have caused it."""
        if refused := self._containment.explain(error):
            return Trial("not_run", refused)
        read = {name for cell in fix.cells for name in cell.usage.reads}
        if lacking := self._lacked() or [name for name in read if type(self._namespace.get(name)) is Missing]:
            return Trial("not_run", f"It lacked {listed(lacking)}, which could not be saved.")
        is_own_doing = step.cut_a_loader or self._detached() or _NEEDS_GPU.search(str(error))
        return Trial("not_run" if is_own_doing else "failed", raised("It", error))

    def _end(self, fix: Fix, step: StepCheck, trial: Trial) -> NoReturn:
        """Checks the data and the models if the cells have passed, sends the result, and ends the process."""
        try:
            step.remove()
            torch.set_num_threads(1)  # as when the splits were first read: the last bits of a result depend on it
            if trial.state == "passed":
                problem = self._models.problem(fix.promise)
                data = Trial("failed", problem) if problem else self._splits.judge(fix, step.valid)
                detail = ", and ".join(filter(None, [trial.detail, data.detail]))
                trial = Trial("passed", f"Tried on CPU: {detail}.") if data.state == "passed" else data
            self._send(Message(tried=fix.key, trial=trial))
        except Exception as error:
            self._send(Message(outcome=own_fault(error)))
        if not forked.AVAILABLE:
            self._send(Message(outcome=Outcome("not_reproduced")))
        os._exit(_PASSED if trial.state == "passed" else _NOT_PASSED)
