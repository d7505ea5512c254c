"""Which steps are logged."""

from numbers import Integral

from lightning.pytorch import Trainer

from lit_layerstats.callbacks.trainer_access import current_step, log_interval


def check_interval(every_n_train_steps: object) -> int | None:
    if every_n_train_steps is None:
        return None
    if (
        isinstance(every_n_train_steps, bool)
        or not isinstance(every_n_train_steps, Integral)
        or every_n_train_steps < 0
    ):
        raise ValueError(
            f"every_n_train_steps must be a whole number of steps, 0 for never, or None to follow the Trainer's "
            f"log_every_n_steps; got {every_n_train_steps!r}"
        )
    return int(every_n_train_steps)


def is_logged(trainer: Trainer, every_n_train_steps: int | None) -> bool:
    """Whether the present step is logged. The answer is the same for all of its micro-batches."""
    interval = log_interval(trainer) if every_n_train_steps is None else every_n_train_steps
    return interval > 0 and (current_step(trainer) + 1) % interval == 0
