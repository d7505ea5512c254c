"""Tells whether a resumed run's loss is put together as it was when the checkpoint was saved."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from lit_layerstats.checks.loss_terms import parts_of
from lit_layerstats.stats.base import Merge, Merged, Plan, Source
from lit_layerstats.tensors.model_view import ModelView
from lit_layerstats.tensors.training import Training

# So many backward passes of a step are read, so many summands of each, and so many forms of a run's losses are kept.
_MOST_PASSES = 2
_MOST_SUMMANDS = 16
_MOST_FORMS = 8

Forms = dict[str, list[float | None]]
"""By the operations that a loss sums, the factor of each. It is None where it varies, or is known only on a device."""


@dataclass
class _Fit:
    """What outlives a step."""

    forms: Forms = field(default_factory=dict)
    saved: Forms = field(default_factory=dict)
    """Those from before a resume."""
    has_changed: bool = False


class LossForm(Source):
    """Collects whether a loss since the resume has had other terms than any before it, or other factors for them."""

    name = "loss_form"
    is_public = False

    def __init__(self, plan: Plan, view: ModelView) -> None:
        super().__init__(plan, view)
        self._fit: _Fit = plan.lasting.setdefault(self.name, _Fit())
        self._has_changed = self.declare(Merge.MAX, 1)

    def clear(self) -> None:
        self._passes = 0

    def before_checkpoint(self, training: Training, kept: dict[str, Any], step: int) -> None:
        if self._fit.forms:
            kept[self.name] = dict(self._fit.forms)

    def start_run(self, training: Training, kept: dict[str, Any], *, is_resumed: bool) -> None:
        self._fit = self.plan.lasting[self.name] = _Fit(saved=kept.get(self.name, {}) if is_resumed else {})

    def before_backward(self, loss: Tensor | None) -> None:
        if loss is None or self._passes >= _MOST_PASSES:
            return
        parts = parts_of(loss)
        summands = [*(term.summand for term in parts.terms), *parts.others][:_MOST_SUMMANDS]
        if not summands:
            return
        self._passes += 1
        fit = self._fit
        operations = " ".join(each.operation for each in summands)
        factors = [each.factor for each in summands]
        if operations in fit.saved:
            fit.has_changed |= _shared(fit.saved[operations], factors) != fit.saved[operations]
        elif fit.saved:
            fit.has_changed = True
        if operations in fit.forms or len(fit.forms) < _MOST_FORMS:
            fit.forms[operations] = _shared(fit.forms.get(operations, factors), factors)

    def end_step(self) -> None:
        if self._passes:
            self._has_changed.value = np.array([self._fit.has_changed], np.float64)

    def result(self, merged: Merged) -> bool:
        return bool(merged[self._has_changed][0] > 0)


def _shared(earlier: list[float | None], factors: list[float | None]) -> list[float | None]:
    """`earlier`, with None for each factor that is another now."""
    return [
        then if then is not None and now is not None and math.isclose(then, now, rel_tol=1e-3) else None
        for then, now in zip(earlier, factors, strict=True)
    ]
