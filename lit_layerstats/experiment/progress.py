"""Progress bars that stay short when the output is a file."""

import sys
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

_SECONDS_APART_IN_A_FILE = 60


def progress_bar(description: str, total: int | None, unit: str, **options: Any) -> "tqdm[Any]":
    """A file can't overwrite a line, so there the bar is drawn at the start, once a minute and at the end."""
    seconds = 0.1 if sys.stderr.isatty() else _SECONDS_APART_IN_A_FILE
    return tqdm(desc=description, total=total, unit=unit, mininterval=seconds, miniters=1, **options)


class StepBar(ProgressBar):
    """Counts optimizer steps. Lightning's bars count epochs, which a run of `max_steps` doesn't have."""

    def __init__(self) -> None:
        super().__init__()
        self._is_enabled = True
        self._bar: tqdm[Any] | None = None

    def disable(self) -> None:
        self._is_enabled = False

    def enable(self) -> None:
        self._is_enabled = True

    def print(self, *values: Any, **options: Any) -> None:
        with tqdm.external_write_mode():
            print(*values, **options)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        """The bar opens after the first step and closes with the last, between the monitor's two tables."""
        if not self._is_enabled:
            return
        if self._bar is None:
            self._bar = progress_bar("Training", trainer.max_steps, "step", initial=trainer.global_step)
        self._bar.set_postfix(trainer.progress_bar_metrics, refresh=False)
        self._bar.update(trainer.global_step - self._bar.n)
        if trainer.global_step >= trainer.max_steps:
            self._bar.close()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
