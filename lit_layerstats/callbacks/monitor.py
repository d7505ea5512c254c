"""The callback."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lit_layerstats.callbacks import trainer_access
from lit_layerstats.callbacks.base import Callback, is_readable
from lit_layerstats.callbacks.handback import Handback
from lit_layerstats.callbacks.run import Results, Run
from lit_layerstats.callbacks.schedule import check_interval
from lit_layerstats.callbacks.settings import Settings, check_dirpath, check_stats
from lit_layerstats.health import Finding
from lit_layerstats.health.checks import check_names, check_thresholds
from lit_layerstats.layout import Layout, Overrides, check_detail, check_prefix, check_sources
from lit_layerstats.sources.sampler import Sampler
from lit_layerstats.summary import summarize
from lit_layerstats.summary.kernels.dispatch import forced_backend


class LayerStatsMonitor(Callback):
    """Logs exact statistics of every layer, keeps their history, and names the layer that goes wrong.

    Args:
        sources: Any of "weight", "grad", "update", "act", "act_grad" and "optim".
        every_n_train_steps: How often to log; 0 for never. None follows the Trainer's `log_every_n_steps`.
        detail: The finest scopes to log: "global", "layer" or "tensor".
        stats: "all", or names. None logs all for `model` and `global_*`, and a brief set for the other scopes.
        layers: Where the blocks are, such as `["net.block{}"]`. None has them found.
        components: Component -> name -> path of a parameter. Only these are then hidden.
        exclude: Paths to leave out of everything, such as `["teacher.*"]`.
        prefix: Goes before every key.
        histograms: Whether to log histograms, and the quantiles and underflow shares that come from them.
        mask_key: Where the batch has its padding mask. None finds `attention_mask` or `sequence_ids`.
        update_memory_mb: The most that the copy behind `update` may take; past it `update` is estimated.
        eager_sampling: Whether to run sampled steps of a compiled model eagerly, to see inside it.
        record_every_step: Whether the checks see every step, rather than the logged ones and the first ten.
        checks: False, or by a check's name False or its threshold.
        stop_on: The names of findings that end the run.
        history: Whether to write the history that `load_history` and `lit-layerstats report` read.
        dirpath: Its folder or fsspec URL. By default `<log_dir>/layerstats/<a new id>`.
        verbose: Whether to print the layout at the start and a table of the layers at the end.
    """

    def __init__(
        self,
        *,
        sources: Sequence[str] = ("weight", "grad", "update", "act"),
        every_n_train_steps: int | None = None,
        detail: str = "layer",
        stats: str | Sequence[str] | None = None,
        layers: Sequence[str] | None = None,
        components: Mapping[str, Mapping[str, str]] | None = None,
        exclude: Sequence[str] = (),
        prefix: str = "",
        histograms: bool = False,
        mask_key: str | int | None = None,
        update_memory_mb: float | None = 256,
        eager_sampling: bool = False,
        record_every_step: bool = False,
        checks: bool | Mapping[str, bool | float] = True,
        stop_on: Sequence[str] = (),
        history: bool = True,
        dirpath: str | os.PathLike[str] | None = None,
        verbose: bool = True,
    ) -> None:
        self.prefix = check_prefix(prefix)
        self._settings = Settings(
            check_sources(sources),
            check_interval(every_n_train_steps),
            check_detail(detail),
            check_stats(stats, histograms=histograms),
            Overrides.of(layers, components, exclude),
            prefix,
            histograms,
            mask_key,
            update_memory_mb,
            eager_sampling,
            record_every_step,
            check_thresholds(checks),
            check_names("stop_on", stop_on),
            history,
            check_dirpath(dirpath),
            verbose,
        )
        self._own_results, self._handback = Results(), Handback()
        self._run: Run | None = None

    @property
    def _results(self) -> Results:
        self._own_results = self._handback.receive() or self._own_results
        return self._own_results

    @property
    def latest(self) -> dict[str, float]:
        """The keys and values of the last logged step."""
        return self._results.latest

    @property
    def findings(self) -> list[Finding]:
        """What the checks have found in this run."""
        return self._results.findings

    @property
    def layout(self) -> Layout | None:
        """Which tensor is which layer; it prints as a table. None before a fit."""
        return self._results.layout

    @property
    def _sampler(self) -> Sampler | None:
        return self._run.sampling.sampler if self._run else None

    def __getstate__(self) -> dict[str, Any]:
        # A model refers to its Trainer's callbacks, and a run refers to the live model and to open files.
        return {**self.__dict__, "_run": None}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            # A second fit that goes on counting steps goes on in the folder that was asked for.
            earlier, self._own_results = self._results, Results()
            if self._settings.dirpath and 0 <= earlier.last_step < trainer_access.current_step(trainer):
                self._own_results.history = earlier.history

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        settings = self._settings
        if forced_backend():
            summarize([torch.ones(1, device=trainer.strategy.root_device)])  # Raises now if that one can't run.
        self._run = run = Run(trainer, settings, self._results)
        layout = run.sampling.plan.layout
        if run.sampling.layout_warning:
            run.notices.warn("layout", run.sampling.layout_warning)
        if run.sampling.plan.ranks.world_size < trainer.world_size:
            run.notices.warn("ranks", "this strategy doesn't use torch.distributed, so statistics are rank 0's own")
        if settings.stop_on and (trainer.min_epochs or trainer.min_steps):
            run.notices.warn("stop", "stop_on can't end the run before the Trainer's min_epochs and min_steps are met")
        if settings.verbose and trainer.is_global_zero:
            with run.guard("printing"):
                print(f"LayerStatsMonitor found this layout:\n{layout}\n", flush=True)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.start_training()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._run:
            self._run.start_batch(batch)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if sampler := self._sampler:
            sampler.before_backward(loss)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run and (sampler := self._sampler):
            sampler.after_backward()
            self._run.sampling.end_passes()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._run and (sampler := self._sampler):
            self._run.sampling.end_passes()
            sampler.before_step(trainer_access.bare_optimizer(optimizer))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._run:
            self._run.end_batch()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:  # A batch that the module skips has a start and no end.
            self._run.sampling.end_batch()

    on_train_epoch_end = on_validation_start

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.sampling.abandon_step()
            self._run.save()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run, self._run = self._run, None
        if run and trainer.is_global_zero:
            run.publisher.close(trainer)
            with run.guard("handing the results back from a spawned process"):
                self._handback.send(self._results)
            with run.guard("printing"):
                if self._settings.verbose:
                    print(f"\n{run.summary()}", flush=True)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        run, self._run = self._run, None
        if run:
            run.sampling.salvage_step()
            run.save(after_exception=True)

    def state_dict(self) -> dict[str, Any]:
        if self._run:
            self._run.save()
        return self._results.to_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if is_readable(state_dict):
            self._results.load(state_dict)
