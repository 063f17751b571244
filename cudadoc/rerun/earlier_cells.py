"""Picks the earlier cells that a replay has to run first, from their source."""

from __future__ import annotations

import re
from collections.abc import Collection

from ..program.source.cell import Cell
from ..program.source.slicing import Effects, Program, backward_slice

_SEEDS = re.compile(r"\b(manual_seed|seed|set_seed|seed_everything|set_default_\w+)\(")
_RESET = re.compile(r"^\s*%reset( +-[fs]+)* *$", re.MULTILINE)
_TRAINS = re.compile(r"\.(backward|step)\(")


def cells_behind(names: Collection[str], history: list[Cell], consumed: Collection[str] = ()) -> list[Cell]:
    """Lists the cells that made the names, oldest first. Reading a name in `consumed`, like a generator, changes it."""
    last_reset = max((n for n, cell in enumerate(history) if _RESET.search(cell.text)), default=0)
    cells = [cell for cell in history[last_reset:] if cell.tree.body]
    program = Program(cells)

    def effects(cell: Cell) -> Effects:
        found = program.cell_effects(cell)
        if _TRAINS.search(cell.text):
            found.changes |= cell.usage.reads - program.definitions.keys() - program.imported
        found.changes |= program.with_globals(cell.usage.reads) & set(consumed)
        found.always = cell.random_state is None and bool(_SEEDS.search(cell.text))
        return found

    wanted = program.with_globals(names) | {"*"}  # `from fastai.vision.all import *` may bind any name
    return [cell for cell, _ in backward_slice(wanted, cells, effects)][::-1]


def with_dependencies(targets: list[Cell], history: list[Cell]) -> list[Cell]:
    """Lists the cells of `history` that are among the targets, or that a target needs."""
    wanted = set(map(id, targets))
    for target in targets:
        end = next((n for n, cell in enumerate(history) if cell is target), len(history))
        wanted.update(map(id, cells_behind(target.usage.reads, history[:end])))
    return [cell for cell in history if id(cell) in wanted]
