"""What the callbacks need to know of a Trainer. Every use of a private Lightning name is here."""

from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer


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


def tensor_parallel_size(trainer: Trainer) -> int:
    """How many consecutive ranks work on the same batch."""
    mesh = getattr(trainer.strategy, "_device_mesh", None)
    return int(mesh["tensor_parallel"].size()) if mesh is not None else 1


def data_parallel_size(trainer: Trainer) -> int:
    return trainer.world_size // tensor_parallel_size(trainer)


def holds_own_data(trainer: Trainer) -> bool:
    """False on a tensor-parallel rank that repeats the batch of its group's first rank."""
    return trainer.global_rank % tensor_parallel_size(trainer) == 0


def bare_optimizer(optimizer: Any) -> Optimizer:
    """The optimizer inside a `LightningOptimizer`."""
    bare: Optimizer = vars(optimizer).get("_optimizer", optimizer)
    return bare
