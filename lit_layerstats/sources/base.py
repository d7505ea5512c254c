"""What every source is given, and what it gives back."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lit_layerstats._guard import Guard
from lit_layerstats._warnings import Notices
from lit_layerstats.batches.containers import Key
from lit_layerstats.layout import Layout
from lit_layerstats.sources.training import Ranks, Training
from lit_layerstats.summary import empty


@dataclass(frozen=True)
class Plan:
    """What fixes the size of a step's readings. It is the same on every rank, even on one where all else fails."""

    layout: Layout
    ranks: Ranks
    device: torch.device
    """Where tables live."""
    is_sharded: bool
    histograms: bool
    mask_key: Key | None
    update_memory_mb: float | None
    unit_counts: dict[int, int]
    """By the row of its weight, how many outputs each module has that may feed a ReLU."""

    def empty(self, rows: int | None = None) -> Tensor:
        """By default with a row for each parameter."""
        return empty(len(self.layout.tensors) if rows is None else rows, histograms=self.histograms, device=self.device)

    def no_marks(self, length: int) -> Tensor:
        return torch.zeros(length, dtype=torch.int32, device=self.device)


@dataclass
class Readings:
    """Tables of summaries, which merge over ranks, and marks: small counts that add up over ranks."""

    tables: dict[str, Tensor] = field(default_factory=dict)
    marks: dict[str, Tensor] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    """Host values that stay on this rank."""


@dataclass(frozen=True)
class Step:
    plan: Plan
    training: Training
    guard: Guard
    notices: Notices


class Source:
    """Reads one kind of value during one sampled step. The methods come in the order in which they are called."""

    name: str
    follows_data = False
    """Whether each rank has values of its own, however the model is sharded."""

    def __init__(self, step: Step) -> None:
        self.step, self.plan, self.training = step, step.plan, step.training
        self.readings = self.blank(step.plan)
        self.failed = False

    @classmethod
    def blank(cls, plan: Plan) -> Readings:
        """Readings of the right size with nothing in them."""
        return Readings({cls.name: plan.empty()})

    def start_batch(self, batch: object) -> None:
        pass

    def before_backward(self, loss: Tensor) -> None:
        pass

    def after_backward(self) -> None:
        pass

    def before_step(self, optimizer: Any) -> None:
        """Called once for each optimizer."""

    def end_batch(self) -> None:
        """Take everything off the model. This is called after a failure too."""

    def end_step(self) -> None:
        pass
