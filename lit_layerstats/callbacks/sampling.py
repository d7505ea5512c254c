"""Takes a Trainer's sampled steps through the sources, and keeps their readings until the host may wait for them."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer

from lit_layerstats._guard import Guard
from lit_layerstats._warnings import Notices
from lit_layerstats.batches.containers import find_holders
from lit_layerstats.callbacks import trainer_access
from lit_layerstats.callbacks.settings import Settings
from lit_layerstats.metrics.exchange import StepReadings, merge_over_ranks, move_to_host, size_in_bytes
from lit_layerstats.sources.base import Plan, Step
from lit_layerstats.sources.model_view import LayoutCache
from lit_layerstats.sources.sampler import Sampler
from lit_layerstats.sources.training import Training
from lit_layerstats.sources.units import unit_counts
from lit_layerstats.summary import table_device

# Past this, readings go to the host without waiting for a logged step.
MOST_PENDING_BYTES = 64 << 20
# What a step's readings take beside their tensors' elements.
_OVERHEAD_BYTES = 16 << 10
_MASK_KEYS = ("attention_mask", "sequence_ids")


@dataclass(frozen=True)
class Pending:
    """A sampled step, merged over ranks."""

    step: int
    is_logged: bool
    has_stepped: bool
    plan: Plan
    readings: StepReadings


class Sampling:
    def __init__(self, trainer: Trainer, settings: Settings, guard: Guard, notices: Notices) -> None:
        self._trainer = trainer
        self._settings, self._guard, self._notices = settings, guard, notices
        self._cache = LayoutCache(settings.overrides)
        training = self._training()
        self.plan, self.layout_warning = self._plan_for(training), training.view.warning
        self.sampler: Sampler | None = None
        self._step, self._is_logged = -1, False
        self._during_batch = ExitStack()
        self._pending: list[Pending] = []
        self._pending_bytes = 0

    def _training(self) -> Training:
        return trainer_access.training_of(self._trainer, self._cache.view(trainer_access.watched_model(self._trainer)))

    def _plan_for(self, training: Training) -> Plan:
        settings, view = self._settings, training.view
        return Plan(
            view.layout,
            training.ranks,
            table_device(self._trainer.strategy.root_device),
            training.is_sharded,
            False,
            settings.mask_key,
            settings.update_memory_mb,
            unit_counts(view) if "units" in settings.readers else {},
        )

    def start_batch(self, batch: object, step: int, *, is_logged: bool) -> None:
        self.end_batch()
        if self.sampler is None or step != self._step:
            self._step, self._is_logged = step, is_logged
            training = None
            with self._guard("reading the model's layout"):
                found = self._training()
                self.plan, training = self._plan_for(found), found
            plan = replace(self.plan, histograms=self._settings.histograms and is_logged)
            context = Step(plan, training, self._guard, self._notices) if training else None
            self.sampler = Sampler(plan, self._settings.readers, self._guard, context)
        self._during_batch.callback(self.sampler.end_batch)
        if trainer_access.hides_its_batches(self._trainer):
            if {"act", "act_grad"} & set(self._settings.sources) and find_holders(batch, _MASK_KEYS):
                self._notices.warn(
                    "iter", "with dataloader_iter no batch's mask is known, so activations include padding"
                )
            batch = None
        self.sampler.start_batch(batch)
        with self._guard("preparing a sampled step"):
            if self._settings.eager_sampling:
                self._during_batch.enter_context(torch.compiler.set_stance("force_eager"))
            if not self._trainer.lightning_module.automatic_optimization:
                for optimizer in self._trainer.optimizers:
                    if hasattr(optimizer, "_optimizer_step_pre_hooks"):
                        self._during_batch.callback(optimizer.register_step_pre_hook(self._before_bare_step).remove)

    def _before_bare_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Lightning doesn't announce the step of an optimizer from `optimizers(use_pl_optimizer=False)`."""
        closure: Callable[[], Any] | None = kwargs.get("closure") or next(filter(callable, args[1:]), None)
        sampler = self.sampler
        if sampler is None:
            return None
        if closure is None:
            sampler.before_step(optimizer)
            return None

        def closure_then_read() -> Any:
            loss = closure()
            sampler.before_step(optimizer)
            return loss

        return args[:1], {**kwargs, "closure": closure_then_read}

    def end_passes(self) -> None:
        """Under automatic optimization any later pass is not training's, but another callback's."""
        if self.sampler is not None and self._trainer.lightning_module.automatic_optimization:
            self.sampler.end_batch()

    def end_batch(self) -> None:
        self._during_batch.close()

    def end_step(self) -> None:
        self.end_batch()
        sampler, self.sampler = self.sampler, None
        if sampler is None:
            return
        with self._guard("merging the ranks' summaries"):
            readings = sampler.end_step()
            if sampler.plan.ranks.world_size > 1:
                merge_over_ranks(readings, sampler.plan, dist.all_reduce)
            self._pending.append(Pending(self._step, self._is_logged, sampler.has_stepped, sampler.plan, readings))
            self._pending_bytes += size_in_bytes(readings) + _OVERHEAD_BYTES

    def salvage_step(self) -> None:
        """After an exception, keep what the step has shown so far, unless that would take a collective."""
        if self.plan.ranks.world_size == 1:
            self._is_logged = False
            self.end_step()
        self.abandon_step()

    def abandon_step(self) -> None:
        self.end_batch()
        self.sampler = None

    @property
    def is_full(self) -> bool:
        return self._pending_bytes > MOST_PENDING_BYTES

    def take_pending(self) -> list[Pending]:
        """The steps so far, on the host."""
        pending, self._pending, self._pending_bytes = self._pending, [], 0
        move_to_host([entry.readings for entry in pending])
        return pending
