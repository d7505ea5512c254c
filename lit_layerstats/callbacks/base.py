"""The base class of this package's callbacks."""

from typing import TYPE_CHECKING, Any

import lightning.pytorch
from lightning.pytorch import LightningModule, Trainer

from lit_layerstats._warnings import warn

STATE_FORMAT = 1

if TYPE_CHECKING:

    class _OtherCallback: ...

else:
    from pytorch_lightning import Callback as _OtherCallback


class Callback(lightning.pytorch.Callback, _OtherCallback):
    """Lightning ships as two packages with distinct classes, and each Trainer accepts only its own callbacks."""

    prefix: str
    _position: int | None = None

    @property
    def state_key(self) -> str:
        """By prefix and by position among its like, so that other arguments may change when a run is resumed."""
        # A Trainer demands distinct keys before it tells a callback its position.
        return self._generate_state_key(
            prefix=self.prefix, position=id(self) if self._position is None else self._position
        )

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        alike = [other for other in callbacks if type(other) is type(self) and other.prefix == self.prefix]
        self._position = alike.index(self) if self in alike else 0


def is_readable(state: dict[str, Any]) -> bool:
    """Whether this release can take up a callback's state from a checkpoint."""
    if state.get("format", STATE_FORMAT) > STATE_FORMAT:
        warn(
            f"the checkpoint's callback state has format {state['format']}, and this release reads formats up to "
            f"{STATE_FORMAT}, so the callback starts afresh: upgrade lit-layerstats to continue it"
        )
        return False
    return "format" in state
