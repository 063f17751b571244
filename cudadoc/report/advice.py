"""What set the limit, and what to change."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class LimitSource:
    variable: str | None = None  # the user's name for the model or table
    module: str | None = None  # the path within it, such as "bert.embeddings.position_embeddings"
    setting: str | None = None  # the expression behind the limit, such as "model.config.vocab_size"
    inferred: bool = False  # matched by size rather than by identity


@dataclass
class Advice:
    cause: str  # a stable name, such as "labels_one_based"
    text: str
    fix: str | None = None  # code to paste
