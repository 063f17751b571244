"""Tells which of a living kernel's saved states a newer one outdates, so that stops do not pile up copies."""

from __future__ import annotations

import zlib
from pathlib import Path

from .references import CopyPriority
from .take import Snapshot

_SAMPLED = 4096  # bytes of each storage
_Weights = dict[tuple[int, int], int]  # by a storage's identity and address: a checksum of its start


class Succession:
    """A state is outdated if its weights live on, unchanged or as healthy cells left them.

    What a failing cell wrote may be spoiled. It neither outdates earlier weights nor is worth a state of its own.
    """

    def __init__(self) -> None:
        self._states: dict[Path, _Weights] = {}  # without the suspect ones
        self._weights: _Weights = {}  # of the last snapshot
        self._suspect: set[tuple[int, int]] = set()
        self._has_failed = False

    def follow(self, snapshot: Snapshot) -> None:
        """Notes what the last cell did to the weights. Call it with each new snapshot."""
        if self._states:
            before, self._weights = self._weights, _weights(snapshot)
            written = {key for key, _ in self._weights.items() - before.items()}
            self._suspect = self._suspect | written if self._has_failed else self._suspect - written
            self._suspect &= self._weights.keys()
        self._has_failed = False

    def add(self, path: Path, snapshot: Snapshot) -> list[Path]:
        """Notes that the newest snapshot is being saved to `path`, and returns the states that it outdates."""
        now = self._weights = self._weights if self._states else _weights(snapshot)
        sound = {key: checksum for key, checksum in now.items() if key not in self._suspect}
        outdated = [
            earlier
            for earlier, weights in self._states.items()
            if all(key in sound or now.get(key) == checksum for key, checksum in weights.items())
        ]
        self._states[path], self._has_failed = sound, True
        return outdated


def _weights(snapshot: Snapshot) -> _Weights:
    return {
        (identity, stored.address): zlib.crc32(stored.copied(_SAMPLED) or b"")
        for identity, stored in snapshot.references.storages.items()
        if stored.priority == CopyPriority.TRAINED
    }
