"""What is on disk when a run is killed. A copy of the folder, made while the run goes on, stands for that."""

import os
import shutil
import time
from unittest import mock

import lightning as L
import pytest
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from lit_layerstats import load_scalars
from lit_layerstats.engine import step_scalars
from tests.integrations.runs import Scored
from tests.integrations.test_watch import watch
from tests.models import Task, adamw, loader, loss_of, monitor, trainer
from tests.ranks import run_on_ranks

pytestmark = pytest.mark.slow


def losses_on_disk(count):
    """It gives the writer's thread time, but never tells it to write."""
    deadline = time.monotonic() + 60
    while True:
        try:
            losses = list(load_scalars("run").loss.dropna())
        except (ValueError, FileNotFoundError, AttributeError):
            losses = []
        if len(losses) >= count or time.monotonic() > deadline:
            return losses
        time.sleep(0.1)


def stalling_after_12_steps():
    model, losses = Scored(), []
    is_shared = dist.is_initialized()
    model = nn.parallel.DistributedDataParallel(model) if is_shared else model
    optimizer = adamw(model.parameters())
    with (
        mock.patch.object(step_scalars, "SECONDS_BETWEEN_BACKUPS", 0.05),
        watch(model, optimizer, history=True, dirpath="run", every_n_train_steps=50, checks=False) as watcher,
    ):
        for batch in [*loader(4 if is_shared else 8)] * 3:
            (loss := model(**batch).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            watcher.step(loss)
            losses.append(loss.item())
        return losses, losses_on_disk(12)


def test_the_steps_that_have_ended_reach_the_disk_with_no_later_sample():
    losses, stored = stalling_after_12_steps()
    assert stored == losses


@pytest.mark.xdist_group("ranks")
def test_on_two_ranks_they_reach_it_as_the_mean_of_both():
    (first, stored), (second, _) = run_on_ranks(stalling_after_12_steps, 2)
    assert stored == pytest.approx([(one + other) / 2 for one, other in zip(first, second, strict=True)])


class Logging(Task):
    def training_step(self, batch):
        loss = super().training_step(batch)
        self.log("train_loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.val_loss = loss_of(self.net, batch)
        self.log("val_loss", self.val_loss)


class KilledAfterSaving(ModelCheckpoint):
    def _save_checkpoint(self, trainer, filepath):
        super()._save_checkpoint(trainer, filepath)
        if trainer.is_global_zero and not os.path.exists("killed"):
            shutil.copytree("run", "killed")


def fit_until_killed(*callbacks, validates=False, **options):
    task, watcher = Logging(), monitor(history=True, dirpath="run", every_n_train_steps=50, checks=False)
    fit = trainer(watcher, *callbacks, enable_checkpointing=True, max_steps=5, num_sanity_val_steps=0, **options)
    fit.fit(task, loader(8 // fit.num_devices), loader(count=8) if validates else None)
    return task


def test_a_checkpoint_in_a_batch_has_what_the_user_logged_in_that_batch():
    task = fit_until_killed(KilledAfterSaving("saved", every_n_train_steps=3))
    assert list(load_scalars("killed").train_loss_step) == [loss.item() for loss in task.losses[:3]]


def test_a_checkpoint_at_the_end_of_an_epoch_has_the_epochs_numbers():
    task = fit_until_killed(KilledAfterSaving("saved", save_on_train_epoch_end=True), validates=True)
    last = load_scalars("killed").iloc[-1]
    assert (last.step, last.val_loss > 0) == (3, True)
    assert last.train_loss_epoch == pytest.approx(sum(task.losses[:4]).item() / 4)


def test_a_validation_after_a_checkpoint_of_the_same_step_is_kept_at_once():
    class KilledAfterValidation(L.Callback):
        def on_validation_end(self, trainer, task):
            if not os.path.exists("killed"):
                self.val_loss = task.val_loss.item()
                shutil.copytree("run", "killed")

    killer = KilledAfterValidation()
    fit_until_killed(killer, ModelCheckpoint("saved", every_n_train_steps=4), validates=True)
    assert load_scalars("killed").iloc[-1].val_loss == pytest.approx(killer.val_loss)


def checkpoint_on_two_ranks():
    with mock.patch.multiple(step_scalars, SECONDS_BETWEEN_BACKUPS=1000, _SECONDS_AT_A_CHECKPOINT=60):
        task = fit_until_killed(KilledAfterSaving("saved", every_n_train_steps=3), strategy=DDPStrategy(), devices=2)
    return [loss.item() for loss in task.losses[:3]]


@pytest.mark.xdist_group("ranks")
def test_a_checkpoint_on_two_ranks_has_the_losses_since_the_last_sample():
    first, second = run_on_ranks(checkpoint_on_two_ranks, 2)
    means = [(one + other) / 2 for one, other in zip(first, second, strict=True)]
    assert list(load_scalars("killed").loss) == pytest.approx(means)
