"""Checksums of storages, computed where they live. `Tensor._version` misses too many writes to be of use.

A storage is read as a table of 64-bit words. Its row and column sums change with any single write and with nearly any
reordering; they are then scrambled by position and added up. Only eight bytes for each storage cross to the host.
"""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

_COLUMNS = 1021  # a prime, so that rows do not line up with the tensor's own
_BATCH_WORDS = 2**18
_ODD = 0x2545F4914F6CDD1D


def checksums(raws: list[Tensor]) -> list[int]:
    """`raws` are whole storages as uint8, none empty, all on one device."""
    results: list[Tensor] = []
    batch: list[list[Tensor]] = []
    words = 0
    for raw in raws:
        batch.append(_digest(raw))
        words += sum(map(len, batch[-1]))
        if words >= _BATCH_WORDS:
            results.append(_running_totals(batch))
            batch, words = [], 0
    if batch:
        results.append(_running_totals(batch))
    return torch.cat(results).tolist() if results else []


def _digest(raw: Tensor) -> list[Tensor]:
    whole = len(raw) // 8 * 8
    words, parts = raw[:whole].view(torch.int64), []
    if (rows := len(words) // _COLUMNS) > 1:
        table = words[: rows * _COLUMNS].view(rows, _COLUMNS)
        words, parts = words[rows * _COLUMNS :], [table.sum(0), table.sum(1)]
    return [*parts, words] + ([raw[whole:].long()] if whole < len(raw) else [])


def _running_totals(batch: list[list[Tensor]]) -> Tensor:
    lengths = [sum(map(len, parts)) for parts in batch]
    words = torch.cat([part for parts in batch for part in parts])
    positions = torch.arange(1, max(lengths) + 1, device=words.device) * _ODD
    words += torch.cat([positions[:length] for length in lengths])
    for _ in range(2):
        words ^= (words >> 32) & 0xFFFFFFFF
        words *= _ODD
    totals = words.cumsum(0)
    ends = torch.stack([totals[end - 1] for end in itertools.accumulate(lengths)])
    return ends.diff(prepend=ends.new_zeros(1))
