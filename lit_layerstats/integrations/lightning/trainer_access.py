"""What the callbacks need to know of a Trainer. Every use of a private Lightning name is here."""

import inspect
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import nn
from torch.optim import Optimizer

from lit_layerstats.capture.patches import Patch
from lit_layerstats.engine.adapter import DEEPSPEED_STEPS, LoopAdapter
from lit_layerstats.engine.keeping import Call
from lit_layerstats.engine.schedule import is_due
from lit_layerstats.sinks.services import is_a
from lit_layerstats.stats.base import LoopInfo
from lit_layerstats.tensors.deepspeed import DeepSpeedTraining, out_of_reach
from lit_layerstats.tensors.distributed import Ranks
from lit_layerstats.tensors.model_view import ModelView
from lit_layerstats.tensors.training import Training


class DeepSpeedSteps:
    """Owns, for as long as one DeepSpeed engine lives, its count of steps before the present batch and now.

    Lightning starts to count micro-batches anew in each epoch. DeepSpeed, which takes the steps, counts on.
    It compares counts, since the user may move a boundary with `set_gradient_accumulation_boundary`. The count includes
    steps that an overflow has skipped, and is the same on all ranks.
    """

    def __init__(self, engine: Any, earlier_steps: int) -> None:
        """`earlier_steps` is the least number that the engine's first step may have."""
        self._before = self._now = int(engine.global_steps)
        self._offset = max(0, earlier_steps - self._now)
        self._batch = -1

    def look(self, engine: Any, batch: int) -> None:
        """It must be called after every batch. `batch` is any number that differs from one batch to the next."""
        if batch != self._batch:
            self._batch = batch
            self._before = self._now
        self._now = int(engine.global_steps)

    @property
    def current(self) -> int:
        """The step that the present batch belongs to."""
        return self._before + self._offset

    @property
    def has_ended(self) -> bool:
        return self._now != self._before


# By engine, so that all callbacks of a fit share one count.
_DEEPSPEED_STEPS: WeakKeyDictionary[Any, DeepSpeedSteps] = WeakKeyDictionary()


def deepspeed_engine(trainer: Trainer) -> Any:
    """None under other strategies, and until the strategy has made its engine."""
    engine = getattr(trainer.strategy, "deepspeed_engine", None)
    return engine if is_a(engine, "DeepSpeedEngine") else None


def unreadable_sources(trainer: Trainer) -> dict[str, str]:
    """Those that the strategy keeps out of reach for the whole fit, each with the reason. All ranks find the same."""
    return {} if (engine := deepspeed_engine(trainer)) is None else out_of_reach(engine)


def _steps_of_earlier_fits(trainer: Trainer) -> int:
    """Each fit gets a new DeepSpeed engine, which knows nothing of them unless it loads a checkpoint."""
    loop = trainer.fit_loop.epoch_loop
    return max(loop._batches_that_stepped, loop.batch_progress.total.completed // trainer.accumulate_grad_batches)


def _is_accumulated_by_deepspeed(trainer: Trainer) -> bool:
    return trainer.accumulate_grad_batches > 1 and is_a(trainer.strategy, "DeepSpeedStrategy")


def _deepspeed_steps(trainer: Trainer) -> DeepSpeedSteps | None:
    """None where Lightning's own count of steps is right."""
    if not _is_accumulated_by_deepspeed(trainer) or (engine := deepspeed_engine(trainer)) is None:
        return None
    loop = trainer.fit_loop.epoch_loop
    if (steps := _DEEPSPEED_STEPS.get(engine)) is None:
        earlier = loop._batches_that_stepped if engine.global_steps else _steps_of_earlier_fits(trainer)
        steps = _DEEPSPEED_STEPS[engine] = DeepSpeedSteps(engine, earlier)
    steps.look(engine, loop.batch_progress.total.ready)
    return steps


def _reloads_loader(trainer: Any) -> bool:
    """A loader that was passed to `fit` comes again as it is. Only a hook makes one anew."""
    return bool(trainer.reload_dataloaders_every_n_epochs) and trainer.fit_loop._data_source.is_module()


def _leftover_micro_batches(trainer: Trainer) -> int:
    """DeepSpeed accumulates across the end of an epoch, where Lightning starts to count anew.

    From then on Lightning clears the gradients in the middle of DeepSpeed's steps. Only ZeRO-2 keeps them elsewhere.
    """
    engine = deepspeed_engine(trainer)
    if engine is None or trainer.current_epoch == 0 or not math.isfinite(trainer.num_training_batches):
        return 0
    leftover = int(trainer.num_training_batches) % trainer.accumulate_grad_batches
    has_own_boundaries = getattr(engine, "_is_gradient_accumulation_boundary", None) is not None
    return 0 if has_own_boundaries or engine.zero_optimization_stage() == 2 else leftover


def current_step(trainer: Trainer) -> int:
    """The step that the loss is logged at, or DeepSpeed's. Unlike `global_step`, it counts once for all optimizers."""
    if steps := _deepspeed_steps(trainer):
        return steps.current
    if _is_accumulated_by_deepspeed(trainer):
        return _steps_of_earlier_fits(trainer)
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def ends_step(trainer: Trainer) -> bool:
    """Whether the batch that has just run is the last micro-batch of its step."""
    steps = _deepspeed_steps(trainer)
    return steps.has_ended if steps else not trainer.fit_loop.epoch_loop._should_accumulate()


def log_interval(trainer: Trainer) -> int:
    return int(trainer.log_every_n_steps)  # type: ignore[attr-defined]


def is_spawned(trainer: Trainer) -> bool:
    """Whether the ranks are children of the process that called `fit`."""
    return hasattr(trainer.strategy.launcher, "get_extra_results")


def hides_its_batches(trainer: Trainer) -> bool:
    """A `training_step` that takes `dataloader_iter` fetches its own, and callbacks are shown the one before."""
    return "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters


def next_batch_index(trainer: Trainer) -> int:
    """Of the batch that a `training_step` with `dataloader_iter` will fetch first."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    return int(fetcher.fetched)


def tensor_parallel_size(trainer: Trainer) -> int:
    """How many consecutive ranks work on the same batch."""
    mesh = getattr(trainer.strategy, "_device_mesh", None)
    return int(mesh["tensor_parallel"].size()) if mesh is not None else 1


def ranks_of(trainer: Trainer) -> Ranks:
    """The ranks that collectives reach."""
    if trainer.world_size == 1 or not (dist.is_available() and dist.is_initialized()):
        return Ranks()
    return Ranks(dist.get_rank(), dist.get_world_size(), tensor_parallel_size(trainer))


def logged_step(trainer: Trainer) -> int:
    """The step of the present batch's loss in the loggers, which a module overrides with `self.log("step", ...)`."""
    own = trainer._logger_connector.metrics["log"].get("step")
    return current_step(trainer) if own is None else int(own)


def logged_values(trainer: Trainer) -> Mapping[str, Any]:
    """The latest of each `self.log`. The public `logged_metrics` would compute them anew, over all ranks."""
    return trainer._logger_connector._logged_metrics


def uncollected_values(trainer: Trainer) -> dict[str, Any]:
    """Those of the present batch or epoch that Lightning has computed, and will collect only after its last hook."""
    results = trainer.fit_loop.epoch_loop._results
    on_step = trainer._logger_connector._first_loop_iter is not None
    found = {}
    for _, item in results.valid_items():
        is_wanted = item.meta.logger and (item.meta.on_step if on_step else item.meta.on_epoch)
        value = item._forward_cache if on_step else item._computed
        if is_wanted and isinstance(value, torch.Tensor):
            found[results._forked_name(item, on_step)[1]] = value.detach().clone()
    return found


def holds_own_data(trainer: Trainer) -> bool:
    """False on a tensor-parallel rank that repeats the batch of its group's first rank."""
    return trainer.global_rank % tensor_parallel_size(trainer) == 0


def bare_optimizer(optimizer: Any) -> Optimizer:
    """The optimizer inside a `LightningOptimizer`."""
    bare: Optimizer = vars(optimizer).get("_optimizer", optimizer)
    return bare


def has_later_step_hooks(trainer: Trainer) -> bool:
    """Whether the user has an `on_before_optimizer_step`, and the clipping after it is of a kind that can be seen."""
    module = trainer.lightning_module
    if is_a(trainer.strategy, "DeepSpeedStrategy") or _is_users_hook(module, "configure_gradient_clipping"):
        return False
    holders = (module, *trainer.callbacks)  # type: ignore[attr-defined]
    return any(_is_users_hook(holder, "on_before_optimizer_step") for holder in holders)


def _is_users_hook(holder: object, name: str) -> bool:
    package = str(getattr(getattr(holder, name), "__module__", "")).partition(".")[0]
    return package not in ("lightning", "pytorch_lightning", "lit_layerstats")


class TrainingStepPatch(Patch):
    """Shows the engine the next call of `training_step`, after all hooks that may change the batch or draw numbers."""

    def __init__(self, trainer: Trainer, run_call: Callable[..., Any]) -> None:
        super().__init__(trainer.strategy, "training_step", self._around)
        self._run_call = run_call

    def _around(self, inner: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.take_off()
        call = Call(
            self._without_wrappers,
            args,
            kwargs,
            lambda args, kwargs: args[0],
            is_whole=True,
            owners=(self.owner.lightning_module.training_step,),
        )
        return self._run_call(call, self.owner.training_step)

    def _without_wrappers(self, *args: Any, **kwargs: Any) -> Any:
        """DDP's wrapper would broadcast. FSDP's gathers the weights, so a replay needs it."""
        strategy = self.owner
        if is_a(strategy, "FSDPStrategy") or is_a(strategy, "ModelParallelStrategy"):
            return type(strategy).training_step(strategy, *args, **kwargs)
        with strategy.precision_plugin.train_step_context():
            return strategy.lightning_module.training_step(*args, **kwargs)


class LightningAdapter(LoopAdapter):
    name = "LayerStatsMonitor"
    is_in_lockstep = True

    def __init__(self, trainer: Trainer, ties: tuple[tuple[str, str], ...]) -> None:
        self._trainer = trainer
        self._ties = ties
        self.is_global_zero = trainer.is_global_zero
        self._is_deepspeed = is_a(trainer.strategy, "DeepSpeedStrategy")

    @property
    def words(self) -> Mapping[str, str]:
        if self._trainer.lightning_module.automatic_optimization:
            of_the_step = {
                "clear": "Lightning clears them in the hook optimizer_zero_grad, so see that an override of that hook "
                "calls optimizer.zero_grad().",
            }
        else:
            of_the_step = {"zero_grad": "zero_grad() on self.optimizers()", "backward": "self.manual_backward(loss)"}
        return of_the_step | {
            "clip": "Trainer(gradient_clip_val=1.0)",
            "mixed": "Trainer(precision='bf16-mixed')",
            "replay": "Look at the code between the model's calls and the backward pass, or give it to "
            "trace_nonfinite.",
            "train": "self.train() before Trainer.fit, which keeps the mode that each module has",
            "schedule": "give it 'interval': 'step' in configure_optimizers, since the default is once an epoch",
            "sampler": "Trainer(use_distributed_sampler=True), or split an IterableDataset by trainer.global_rank",
        }

    def model(self) -> nn.Module:
        """FSDP1 may wrap the LightningModule itself, and then only the wrapper knows how it is sharded."""
        wrapper = self._trainer.strategy.model
        is_fsdp = is_a(wrapper, "FullyShardedDataParallel")
        return wrapper if wrapper is not None and is_fsdp else self._trainer.lightning_module

    def optimizers(self) -> Sequence[Any]:
        return [bare_optimizer(optimizer) for optimizer in self._trainer.optimizers]

    def scaler(self) -> Any:
        return getattr(self._trainer.precision_plugin, "scaler", None)

    def device(self, view: ModelView) -> torch.device:
        return self._trainer.strategy.root_device

    def ranks(self, view: ModelView) -> Ranks:
        return ranks_of(self._trainer)

    def training(self, view: ModelView, ranks: Ranks) -> Training:
        if (engine := deepspeed_engine(self._trainer)) is not None:
            return DeepSpeedTraining(view, ranks, self.device(view), engine)
        return Training(view, ranks, self.device(view), self.scaler())

    def loop_info(self) -> LoopInfo:
        trainer: Any = self._trainer
        return LoopInfo(
            loader=trainer.train_dataloader,
            micro_batches=trainer.accumulate_grad_batches,
            reuses_batches=bool(trainer.overfit_batches),
            reloads_loader=_reloads_loader(trainer),
            leftover_micro_batches=_leftover_micro_batches(trainer),
            ties=self._ties,
        )

    def is_logged(self, step: int) -> bool:
        return is_due(step + 1, log_interval(self._trainer))

    def loggers(self) -> Sequence[Any]:
        return self._trainer.loggers

    def logged_step(self, step: int) -> int:
        return logged_step(self._trainer)

    def folder(self) -> str | None:
        """`trainer.log_dir` without its broadcast, for rank 0 alone. A logger may have no folder."""
        trainer = self._trainer
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return None
        if not trainer.loggers:
            return str(trainer.default_root_dir)
        first = trainer.loggers[0]
        folder = first.log_dir if is_a(first, "TensorBoardLogger") or is_a(first, "CSVLogger") else first.save_dir
        if folder and is_a(first, "MLFlowLogger"):  # MLflow takes every folder in its store for an experiment.
            store = os.path.abspath(folder)
            is_inside = os.path.join(os.path.abspath(trainer.default_root_dir), "").startswith(os.path.join(store, ""))
            folder = os.path.dirname(store) if is_inside else None
        return str(folder or trainer.default_root_dir)

    def incidents_folder(self, dirpath: str | None) -> Path | None:
        """Only rank 0 knows the logger's version."""
        if dirpath is None and not self.is_global_zero:
            return super().incidents_folder(f"{self._trainer.default_root_dir}/layerstats")
        return super().incidents_folder(dirpath)

    def why_steps_are_hidden(self) -> str | None:
        return DEEPSPEED_STEPS if self._is_deepspeed else None

    def bare_model(self) -> nn.Module:
        return self._trainer.lightning_module

    def hyperparameters(self) -> Mapping[str, Any]:
        trainer: Any = self._trainer
        names = ("precision", "accumulate_grad_batches", "gradient_clip_val", "max_steps", "max_epochs", "world_size")
        own = {name: getattr(trainer, name) for name in names} | {"strategy": type(trainer.strategy).__name__}
        return {"trainer": own, "data": getattr(trainer.datamodule, "hparams", {}), **super().hyperparameters()}

    def parallelism(self) -> str:
        size = self._trainer.world_size
        return "1 rank" if size == 1 else f"{size} ranks, {type(self._trainer.strategy).__name__}"
