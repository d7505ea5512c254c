"""Passes what a LightningModule logs on to the history."""

from typing import Any

from lightning.pytorch import Trainer

from lit_layerstats.engine.engine import Engine
from lit_layerstats.integrations.lightning.trainer_access import ends_step, logged_values, uncollected_values


class LoggedValues:
    """Owns, for one fit, the values that have been passed on, and the step that new ones belong to.

    Lightning collects a batch's or an epoch's values only after its last hook, so they are found in a later one.
    """

    def __init__(self, trainer: Trainer, engine: Engine) -> None:
        self._trainer, self._engine = trainer, engine
        self._seen: dict[str, Any] = {}
        self._step: int | None = None

    def pass_on(self, *, next_step: int | None = None, after_validation: bool = False) -> None:
        """Those from before the first step, as of the sanity check, are dropped."""
        present = logged_values(self._trainer)
        if new := {name: value for name, value in present.items() if self._seen.get(name) is not value}:
            self._seen = dict(present)
            if self._step is not None:
                # A validation between two micro-batches sees the weights of the step before.
                step = max(0, self._step - (after_validation and not ends_step(self._trainer)))
                self._add(step, new)
        self._step = self._step if next_step is None else next_step

    def pass_on_early(self) -> None:
        """A checkpoint is saved before the values of its batch or epoch are collected, and no resume logs them."""
        self.pass_on()
        if self._step is not None and self._trainer.training:
            self._add(self._step, uncollected_values(self._trainer))

    def _add(self, step: int, values: dict[str, Any]) -> None:
        self._engine.add_scalars(step, {name: value for name, value in values.items() if name not in ("epoch", "step")})

    def pass_over(self) -> None:
        """Drop what is new, such as the values of single validation batches."""
        self._seen = dict(logged_values(self._trainer))
