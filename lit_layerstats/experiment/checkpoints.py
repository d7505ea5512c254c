"""A cell's checkpoints: `checkpoint-{steps}/model.ckpt`."""

import os
import re
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback

from lit_layerstats.experiment.hiding import Secrets
from lit_layerstats.experiment.shots import stable_number
from lit_layerstats.integrations.lightning import trainer_access

FILE = "model.ckpt"


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """The whole ones by step, ascending. A zip file's index is at its end, so a cut-off file has none."""
    return {step: path for step, path in every_checkpoint_in(folder).items() if path.is_dir() or is_zipfile(path)}


def every_checkpoint_in(folder: Path) -> dict[int, Path]:
    """By step, ascending, with the damaged ones."""
    found = (
        (re.fullmatch(r"checkpoint-(\d+)", path.parent.name), path) for path in folder.glob(f"checkpoint-*/{FILE}")
    )
    return dict(sorted((int(match[1]), path) for match, path in found if match))


class Resumable(Callback):
    """Saves whole checkpoints or none, and seeds each batch anew, so that a resumed run draws the same numbers.

    With `ends_light`, the last step's checkpoint, which is never resumed, has no optimizer state.
    """

    def __init__(self, folder: Path, every_n_steps: int, seed: int, secrets: Secrets, *, ends_light: bool) -> None:
        self._folder, self._interval, self._seed, self._ends_light = folder, every_n_steps, seed, ends_light
        self._secrets = secrets
        self._saved_step = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_step = trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        torch.manual_seed(stable_number(self._seed, trainer.global_rank, trainer.current_epoch, batch_idx) % 2**32)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        is_due = trainer.global_step // self._interval > self._saved_step // self._interval
        if is_due and trainer_access.ends_step(trainer):
            self._save(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step > self._saved_step:
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        self._saved_step = trainer.global_step
        partial = self._folder / ".checkpoint.partial"
        with self._secrets.out_of_hparams("_hparams", trainer.lightning_module, getattr(trainer, "datamodule", None)):
            trainer.save_checkpoint(partial, weights_only=self._ends_light and self._saved_step >= trainer.max_steps)
        if trainer.is_global_zero:
            (folder := self._folder / f"checkpoint-{self._saved_step}").mkdir(exist_ok=True)
            os.replace(partial, folder / FILE)
