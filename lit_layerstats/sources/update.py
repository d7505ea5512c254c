"""What the step really did: the weights after it minus the weights before it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lit_layerstats.sources.base import Plan, Readings, Source, Step
from lit_layerstats.summary import WIDTH, Column, empty, summarize
from lit_layerstats.summary.table import upload

BEFORE, IS_ESTIMATE = "weight before", "update is an estimate"
ESTIMATED_STATISTICS = ("rms", "norm_l1", "norm_l2", "zero_frac", "size", "ratio")
# More would cost time and gain nothing: this many put a dense tensor's norm within about 1%.
_MOST_SAMPLED = 1 << 17
_ADDITIVE = [Column.NONFINITE, Column.ZEROS, Column.M2, Column.M3, Column.M4, Column.ABS_SUM]


class Update(Source):
    name = "update"

    def __init__(self, step: Step) -> None:
        super().__init__(step)
        self._before: dict[int, Tensor | None] = {}
        # By whole sizes, so that sharding doesn't decide which statistics there are.
        trainable = [row for row, parameter in enumerate(self.training.view.parameters) if parameter.requires_grad]
        sizes = [(self.plan.layout.tensors[row].size, self.training.precision(row).itemsize) for row in trainable]
        self._quota = _quota(sizes, self.plan.update_memory_mb)
        if self._quota is not None:
            self.readings.marks[IS_ESTIMATE].fill_(1)
            step.notices.warn(
                IS_ESTIMATE,
                f"a copy of the trainable weights takes {sum(n * width for n, width in sizes) / 2**20:,.1f} MiB, over "
                f"update_memory_mb={self.plan.update_memory_mb}, so `update` is estimated from an even sample of each "
                f"tensor and has only {', '.join(ESTIMATED_STATISTICS)}. Pass update_memory_mb=None for exact values",
            )

    @classmethod
    def blank(cls, plan: Plan) -> Readings:
        before = empty(len(plan.layout.tensors), device=plan.device)
        return Readings({cls.name: plan.empty(), BEFORE: before}, {IS_ESTIMATE: plan.no_marks(1)})

    def before_step(self, optimizer: Any) -> None:
        # Not only this optimizer's parameters: one that no optimizer owns has an update too, of zero.
        parameters, device = self.training.view.parameters, self.plan.device
        rows = [row for row, parameter in enumerate(parameters) if parameter.requires_grad and row not in self._before]
        if not rows:
            return
        weights = self.training.stepped_weights(rows)
        self.readings.tables[BEFORE].index_copy_(0, upload(rows, device), summarize(weights, device=device))
        for row, weight in zip(rows, weights, strict=True):
            self._before[row] = None if weight is None else self._sample(row, weight).clone()

    def end_step(self) -> None:
        before, self._before = self._before, {}
        if not before:
            return
        rows, copies, plan = list(before), list(before.values()), self.plan
        after = self.training.stepped_weights(rows)
        if self._quota is None:
            table = summarize(after, minus=copies, histograms=plan.histograms, device=plan.device)
        else:
            table = plan.empty(len(rows))
            table[:, :WIDTH] = self._estimate(rows, copies, after)
        self.readings.tables[self.name].index_copy_(0, upload(rows, plan.device), table)

    def _estimate(self, rows: list[int], copies: list[Tensor | None], after: list[Tensor | None]) -> Tensor:
        sizes = []
        for row, copy, weight in zip(rows, copies, after, strict=True):
            if copy is not None and weight is not None:
                copy -= self._sample(row, weight)  # In place, to stay within the cap. No estimate depends on the sign.
            sizes.append(0 if weight is None else weight.numel())
        table = summarize(copies, device=self.plan.device)
        whole = upload(sizes, self.plan.device, torch.float64)
        factor = whole / table[:, Column.SIZE].clamp(min=1)
        for column in _ADDITIVE:
            table[:, column] *= factor
        table[:, Column.SIZE] = whole
        return table

    def _sample(self, row: int, weight: Tensor) -> Tensor:
        """A view of the whole tensor, or of every so many of its elements."""
        weight, size = weight.detach(), self.plan.layout.tensors[row].size
        if self._quota is None or size <= self._quota:
            return weight
        stride = math.ceil(size / self._quota)
        while math.gcd(stride, size) > 1:  # Else the sample would keep to a few columns.
            stride += 1
        in_memory_order = weight.permute(sorted(range(weight.dim()), key=weight.stride, reverse=True))
        return in_memory_order.reshape(-1)[::stride]


def _quota(sizes: Sequence[tuple[int, int]], cap_mb: float | None) -> int | None:
    """The most elements to keep of any one tensor, given each one's count and width. None if all of them fit."""
    if cap_mb is None or sum(count * width for count, width in sizes) <= cap_mb * 2**20:
        return None
    room, widths = cap_mb * 2**20, sum(width for _, width in sizes)
    for count, width in sorted(sizes):
        if count * widths > room:
            break
        room, widths = room - count * width, widths - width
    return max(1, min(_MOST_SAMPLED, int(room / widths)))
