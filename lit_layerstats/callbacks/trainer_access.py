"""What the callbacks need to know of a Trainer. Every use of a private Lightning name is here."""

import inspect
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import nn
from torch.optim import Optimizer

from lit_layerstats.sources.deepspeed import DeepSpeedTraining
from lit_layerstats.sources.model_view import ModelView
from lit_layerstats.sources.training import Ranks, Training


def current_step(trainer: Trainer) -> int:
    """The step that the loss is logged at. Unlike `global_step`, it counts once for all optimizers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def ends_step(trainer: Trainer) -> bool:
    """Whether the present batch is the last micro-batch of its step."""
    return not trainer.fit_loop.epoch_loop._should_accumulate()


def log_interval(trainer: Trainer) -> int:
    return int(trainer.log_every_n_steps)  # type: ignore[attr-defined]


def is_dev_run(trainer: Trainer) -> bool:
    return bool(trainer.fast_dev_run)  # type: ignore[attr-defined]


def is_spawned(trainer: Trainer) -> bool:
    """Whether the ranks are children of the process that called `fit`."""
    return hasattr(trainer.strategy.launcher, "get_extra_results")


def hides_its_batches(trainer: Trainer) -> bool:
    """A `training_step` that takes `dataloader_iter` fetches its own, and callbacks are shown the one before."""
    return "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters


def tensor_parallel_size(trainer: Trainer) -> int:
    """How many consecutive ranks work on the same batch."""
    mesh = getattr(trainer.strategy, "_device_mesh", None)
    return int(mesh["tensor_parallel"].size()) if mesh is not None else 1


def ranks_of(trainer: Trainer) -> Ranks:
    """The ranks that collectives reach."""
    if trainer.world_size == 1 or not (dist.is_available() and dist.is_initialized()):
        return Ranks()
    return Ranks(dist.get_rank(), dist.get_world_size(), tensor_parallel_size(trainer))


def watched_model(trainer: Trainer) -> nn.Module:
    """FSDP1 may wrap the LightningModule itself, and then only the wrapper knows how its parameters are sharded."""
    wrapper = trainer.strategy.model
    return wrapper if wrapper is not None and hasattr(wrapper, "_fsdp_wrapped_module") else trainer.lightning_module


def training_of(trainer: Trainer, view: ModelView) -> Training:
    optimizers = [bare_optimizer(optimizer) for optimizer in trainer.optimizers]
    if (engine := getattr(trainer.strategy, "deepspeed_engine", None)) is not None:
        return DeepSpeedTraining(view, optimizers, ranks_of(trainer), engine)
    return Training(view, optimizers, ranks_of(trainer), getattr(trainer.precision_plugin, "scaler", None))


def log_dir(trainer: Trainer) -> str:
    """`trainer.log_dir` without its broadcast, for rank 0 alone. A logger may have no folder."""
    first = next(iter(trainer.loggers), None)
    has_own = any(kind.__name__ in ("TensorBoardLogger", "CSVLogger") for kind in type(first).__mro__)
    folder = first and (first.log_dir if has_own else first.save_dir)
    return str(folder or trainer.default_root_dir)


def holds_own_data(trainer: Trainer) -> bool:
    """False on a tensor-parallel rank that repeats the batch of its group's first rank."""
    return trainer.global_rank % tensor_parallel_size(trainer) == 0


def bare_optimizer(optimizer: Any) -> Optimizer:
    """The optimizer inside a `LightningOptimizer`."""
    bare: Optimizer = vars(optimizer).get("_optimizer", optimizer)
    return bare
