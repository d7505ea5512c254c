"""Hands values to a Trainer's loggers and callbacks."""

import torch
from lightning.pytorch import Trainer

from lit_layerstats._guard import Guard
from lit_layerstats.callbacks.trainer_access import is_spawned

_MOST_SENT_BACK = 64


class Publisher:
    """Calls the loggers itself: `log_dict` takes seconds for thousands of keys, and repeats them at later steps."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._keys: set[str] = set()

    def publish(self, trainer: Trainer, values: dict[str, float], step: int) -> None:
        watched = trainer.callback_metrics
        for key in self._keys - values.keys():
            watched.pop(key, None)
        self._keys = set(values)
        if not values:
            return
        # Lightning moves a watched value to the model's device, and MPS has no float64.
        dtype = torch.float32 if trainer.strategy.root_device.type == "mps" else torch.float64
        watched.update(
            zip(values, torch.tensor(list(values.values()), dtype=dtype, device="cpu").unbind(), strict=True)
        )
        for logger in trainer.loggers:
            with self._guard(f"logging to {type(logger).__name__}"):
                logger.log_metrics(dict(values), step=step)
                logger.save()

    def close(self, trainer: Trainer) -> None:
        """A spawned rank sends `callback_metrics` down a pipe that is read only once it has ended: too many hang it."""
        if is_spawned(trainer):
            for key in sorted(self._keys, key=lambda key: ("model/" not in key, key))[_MOST_SENT_BACK:]:
                trainer.callback_metrics.pop(key, None)
