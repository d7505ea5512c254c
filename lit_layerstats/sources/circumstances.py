"""What the checks need to know of a step besides its statistics."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_layerstats.sources.base import Plan, Readings, Source, Step
from lit_layerstats.sources.shards import local_part
from lit_layerstats.summary.table import move, upload

HAS_GRADIENT, LOSS_IS_NONFINITE, SCALE_IS_BELOW_ONE = "has gradient", "loss is not finite", "loss scale is below 1"


class Circumstances(Source):
    """Its notes are fields of `metrics.snapshot.Facts`."""

    name = "circumstances"

    def __init__(self, step: Step) -> None:
        super().__init__(step)
        rows = len(self.plan.layout.tensors)
        self._has_gradient = np.zeros(rows, np.int32)
        self._facts: dict[str, Any] = {name: np.zeros(rows, bool) for name in ("stepped", "unowned", "is_coarse")}
        self._facts |= {"lr": np.full(rows, np.nan), "full_lr": np.zeros(rows), "is_loss_scaled": False}
        self.readings.notes[self.name] = self._facts

    @classmethod
    def blank(cls, plan: Plan) -> Readings:
        lengths = {HAS_GRADIENT: len(plan.layout.tensors), LOSS_IS_NONFINITE: 1, SCALE_IS_BELOW_ONE: 1}
        return Readings(marks={name: plan.no_marks(length) for name, length in lengths.items()})

    def before_backward(self, loss: Tensor) -> None:
        marks, device = self.readings.marks, self.plan.device
        scale = self.training.loss_scale(device)
        if scale is not None:
            self._facts["is_loss_scaled"] = True
            marks[SCALE_IS_BELOW_ONE] |= scale <= 1
        if scale is None or loss.itemsize >= 4:  # A scaled half-precision loss overflows as a matter of course.
            marks[LOSS_IS_NONFINITE] |= move(~local_part(loss).detach().isfinite().all(), device)

    def before_step(self, optimizer: Any) -> None:
        training, facts = self.training, self._facts
        groups = training.groups(optimizer)
        for row, parameter in enumerate(training.view.parameters):
            if not parameter.requires_grad or (row not in groups and row in training.owned_rows):
                continue
            self._has_gradient[row] |= training.has_gradient(row)
            facts["stepped" if row in groups else "unowned"][row] = True
            facts["is_coarse"][row] = training.precision(row).itemsize < 4
            # A learning rate that is a tensor may be on the device, where reading it would mean waiting.
            if isinstance(lr := groups.get(row, {}).get("lr"), int | float):
                peaks = (groups[row].get(key) for key in ("lr", "initial_lr", "max_lr"))
                facts["lr"][row], facts["full_lr"][row] = lr, max(p for p in peaks if isinstance(p, int | float))

    def end_step(self) -> None:
        self.readings.marks[HAS_GRADIENT] = upload(self._has_gradient, self.plan.device, torch.int32)
