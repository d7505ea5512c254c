"""The gradients: accumulated, reduced over ranks, unscaled and not yet clipped."""

from typing import Any

from lit_layerstats.sources.base import Source, Step
from lit_layerstats.summary import summarize
from lit_layerstats.summary.table import upload


class Grad(Source):
    name = "grad"

    def __init__(self, step: Step) -> None:
        super().__init__(step)
        self._read: set[int] = set()

    def before_step(self, optimizer: Any) -> None:
        """Only this optimizer's parameters are read: another's may hold stale or unfinished gradients."""
        training = self.training
        owned = list(training.groups(optimizer))
        unowned = [row for row in range(len(training.view.parameters)) if row not in training.owned_rows]
        if training.is_unscaled(optimizer):
            self._summarize(owned, is_scaled=False)
            self._summarize(unowned, is_scaled=True)
        else:
            self._summarize(sorted(owned + unowned), is_scaled=True)

    def _summarize(self, rows: list[int], *, is_scaled: bool) -> None:
        parameters, device = self.training.view.parameters, self.plan.device
        rows = [row for row in rows if row not in self._read and parameters[row].requires_grad]
        if not rows:
            return
        self._read.update(rows)
        scale = self.training.loss_scale(device) if is_scaled else None
        table = summarize(
            self.training.gradients(rows),
            scale=None if scale is None else 1 / scale,
            histograms=self.plan.histograms,
            device=device,
        )
        self.readings.tables[self.name].index_copy_(0, upload(rows, device), table)
