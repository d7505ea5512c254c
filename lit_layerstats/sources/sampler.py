"""Runs the sources through one sampled step."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lit_layerstats._guard import Guard
from lit_layerstats.sources.activations import Act, ActGrad
from lit_layerstats.sources.base import Plan, Readings, Source, Step
from lit_layerstats.sources.circumstances import Circumstances
from lit_layerstats.sources.grad import Grad
from lit_layerstats.sources.optim import Optim
from lit_layerstats.sources.units import Units
from lit_layerstats.sources.update import Update
from lit_layerstats.sources.weight import Weight

SOURCE_TYPES: dict[str, type[Source]] = {
    kind.name: kind for kind in (Weight, Grad, Update, Act, ActGrad, Optim, Units, Circumstances)
}
FAILED = "failed"


class Sampler:
    """A source that fails gives blank readings and a mark, so that this rank still joins the merge.

    With no `step`, which means that the model could not be read, all of them do.
    """

    def __init__(self, plan: Plan, names: Sequence[str], guard: Guard, step: Step | None) -> None:
        self.plan, self._names, self._guard = plan, names, guard
        self._training = step.training if step else None
        self._sources: dict[str, Source] = {}
        self._stepped: set[int] = set()
        if step is not None:
            for name in names:
                with guard(f"reading `{name}`"):
                    self._sources[name] = SOURCE_TYPES[name](step)

    @property
    def has_stepped(self) -> bool:
        return bool(self._stepped)

    def _each(self, call: Callable[[Source], None], *, even_failed: bool = False) -> None:
        for source in self._sources.values():
            if even_failed or not source.failed:
                with self._guard(f"reading `{source.name}`") as outcome, torch.no_grad():
                    call(source)
                source.failed |= outcome.failed

    def start_batch(self, batch: object) -> None:
        self._each(lambda source: source.start_batch(batch))

    def before_backward(self, loss: Tensor) -> None:
        self._each(lambda source: source.before_backward(loss))

    def after_backward(self) -> None:
        self._each(lambda source: source.after_backward())

    def before_step(self, optimizer: Any) -> None:
        """Only an optimizer's first announcement counts: LBFGS makes one for each call of its closure."""
        if id(optimizer) not in self._stepped and (self._training is None or self._training.is_stepping()):
            self._stepped.add(id(optimizer))
            self._each(lambda source: source.before_step(optimizer))

    def end_batch(self) -> None:
        self._each(lambda source: source.end_batch(), even_failed=True)

    def end_step(self) -> dict[str, Readings]:
        """This rank's readings by source."""
        self._each(lambda source: source.end_step())
        result = {}
        for name in self._names:
            source = self._sources.pop(name, None)
            failed = source is None or source.failed
            result[name] = SOURCE_TYPES[name].blank(self.plan) if source is None or failed else source.readings
            result[name].marks[FAILED] = self.plan.no_marks(1).fill_(failed)
        return result
