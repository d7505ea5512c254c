"""The callback for token batches."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lit_layerstats._failures import Guard, WarnOnce
from lit_layerstats._pickle_migration import public
from lit_layerstats.batches.analysis import find_problems
from lit_layerstats.batches.conventions import Conventions, conventions_of
from lit_layerstats.batches.view import View
from lit_layerstats.engine.results import is_readable
from lit_layerstats.engine.schedule import is_due
from lit_layerstats.engine.settings import check_interval
from lit_layerstats.integrations.lightning import trainer_access
from lit_layerstats.integrations.lightning.base import Callback, SpawnResults, publish
from lit_layerstats.layout import check_prefix
from lit_layerstats.metrics.batch_stats import COUNTS, count_batch, merge_counts, read_counts
from lit_layerstats.sinks import comet
from lit_layerstats.sinks.loggers import log_to
from lit_layerstats.tensors.shards import collective_device

_STATE_FORMAT = 1


@public()
class BatchMonitor(Callback):
    """Check a language model's first batches under Lightning, and log how many tokens each step trains on.

    Pass it to the Trainer as a callback. It gives the first batches to `analyze_batch`, and warns of their problems. On
    each logged step it logs the counts of `BatchStats`, and the run's `total_tokens` and `total_targets`. See
    docs/batches.md.

    Args:
        every_n_train_steps: How often to log; 0 for never. None follows the Trainer's `log_every_n_steps`.
        check_first_n_batches: How many batches of each rank go through `analyze_batch`.
        strict: Whether a problem in those batches raises a ValueError on all ranks, rather than a warning.
        prefix: Goes before every key.
        conventions: The keyword arguments of `analyze_batch`, such as `objective` and `pad_token_id`.

    Example:
        >>> import lightning as L
        >>> from lit_layerstats import BatchMonitor
        >>> trainer = L.Trainer(callbacks=[BatchMonitor(objective="causal", pad_token_id=0, strict=True)])
    """

    # It owns this rank's counts on the device during a fit, and the totals of all ranks for as long as it lives.

    def __init__(
        self,
        *,
        every_n_train_steps: int | None = None,
        check_first_n_batches: int = 2,
        strict: bool = False,
        prefix: str = "batch/",
        **conventions: Any,
    ) -> None:
        if type(check_first_n_batches) is not int or check_first_n_batches < 0:
            raise ValueError(f"check_first_n_batches must be a whole number, 0 or more; got {check_first_n_batches!r}")
        self.prefix = check_prefix(prefix)
        self._interval = check_interval(every_n_train_steps)
        self._conventions = conventions_of(conventions)
        self._to_check = check_first_n_batches
        self._strict = strict
        self._spawn_results = SpawnResults()
        self._start_fit()

    def _start_fit(self) -> None:
        self._guard = Guard()
        self._warn_once = WarnOnce()
        self._checked = 0
        self._latest: dict[str, float] = {}
        self._totals = [0, 0]
        self._is_whole = True
        # This rank's counts: of the present step, and of all steps since the ranks last added theirs up.
        self._counts: Tensor | None = None
        self._has_failed = False
        self._world_size = 1

    def __getstate__(self) -> dict[str, Any]:
        """Built-in types alone, but for a tokenizer, so that a safe load needs no class but this one."""
        self._take_spawn_results()
        conventions = vars(self._conventions) | {"from_tokenizer": list(self._conventions.from_tokenizer)}
        return self._state_without("_guard", "_warn_once", "_counts") | {"_conventions": conventions}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._start_fit()
        super().__setstate__(state)
        if isinstance(fields := state["_conventions"], dict):
            self._conventions = replace(Conventions(**fields), from_tokenizer=frozenset(fields["from_tokenizer"]))

    @property
    def latest(self) -> dict[str, float]:
        """The keys and values of the last logged step."""
        self._take_spawn_results()
        return self._latest

    def _take_spawn_results(self) -> None:
        if (results := self._spawn_results.receive()) is not None:
            self._latest, self._totals, self._is_whole = results

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._take_spawn_results()
        if stage == "fit":
            totals = self._totals, self._is_whole
            self._start_fit()
            if trainer_access.current_step(trainer):  # A second fit that goes on counting steps.
                self._totals, self._is_whole = totals

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer_access.hides_its_batches(trainer):
            self._warn_once("iter", "with dataloader_iter BatchMonitor sees no batch: use BatchStats in the step")
            return
        self._world_size = trainer_access.ranks_of(trainer).world_size
        self._counts = torch.zeros(2, COUNTS, dtype=torch.int64, device=trainer.strategy.root_device)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._counts is None:
            return
        if self._checked < self._to_check:
            self._checked += 1
            self._check(trainer, batch, batch_idx)
        if trainer_access.holds_own_data(trainer):
            with self._guard("counting a batch's tokens") as outcome:
                counts = count_batch(batch, self._conventions).to(
                    self._counts.device, non_blocking=self._counts.is_cuda
                )
                self._counts = torch.stack([merge_counts(torch.stack([row, counts])) for row in self._counts])
            self._has_failed |= outcome.failed

    def _check(self, trainer: Trainer, batch: object, index: int) -> None:
        found: dict[str, str] = {}
        with self._guard("analysing a batch"):
            try:
                for problem in find_problems(View(batch, self._conventions)).listed:
                    found.setdefault(problem.code, f"[{problem.code}] {problem.message}")
            except ValueError as error:  # Without `strict`, counting is about to say the same.
                found = {"unreadable": str(error)} if self._strict else {}
        place = f"batch {index}"
        if self._world_size > 1:
            place += f" on rank {trainer.global_rank}"
        if not self._strict:
            for code, message in found.items():
                self._warn_once(code, f"{place}: {message}")
            return
        verdicts = [f"{place}: {' '.join(found.values())}" if found else ""] * self._world_size
        if self._world_size > 1:
            dist.all_gather_object(verdicts, verdicts[0])
        if any(verdicts):
            raise ValueError(f"BatchMonitor(strict=True) found a problem in {next(filter(None, verdicts))}")

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._counts is None or not trainer_access.ends_step(trainer):
            return
        interval = trainer_access.log_interval(trainer) if self._interval is None else self._interval
        if is_due(trainer_access.current_step(trainer) + 1, interval):
            values = self._add_up()
            if self._is_whole:
                values |= {"total_tokens": float(self._totals[0]), "total_targets": float(self._totals[1])}
            self._log(trainer, values)
        self._counts[0] = 0

    def _log(self, trainer: Trainer, values: dict[str, float]) -> None:
        earlier = self._latest
        self._latest = {self.prefix + name: value for name, value in values.items()}
        publish(trainer, self._latest, earlier)
        if not values:
            return
        for logger in trainer.loggers:
            with self._guard(f"logging to {type(logger).__name__}"):
                values = self._latest
                if trainer.is_global_zero:
                    values = comet.within_allowance(logger, values, comet.FOR_BATCHES, self._warn_once)
                if values:
                    log_to(logger, values, trainer_access.logged_step(trainer))

    def _add_up(self) -> dict[str, float]:
        """Brings the totals up to date, and gives the present step's values. All ranks must call it."""
        assert self._counts is not None
        stack = self._counts.new_zeros(self._world_size, 3, COUNTS)
        own = stack[dist.get_rank() if self._world_size > 1 else 0]
        own[:2] = self._counts
        own[2] = self._has_failed
        if self._world_size > 1:
            stack = stack.to(collective_device(None, stack.device))
            dist.all_reduce(stack)
        step, since, failed = (merge_counts(part).tolist() for part in stack.cpu().unbind(1))
        self._counts[1] = 0
        self._has_failed = False
        self._totals = [self._totals[0] + since[0], self._totals[1] + since[1]]
        self._is_whole &= not any(failed)
        return {} if any(failed) else read_counts(step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._counts is not None:
            self._add_up()
        self._counts = None
        if trainer.is_global_zero:
            with self._guard("handing the results back from a spawned process"):
                self._spawn_results.send((self._latest, self._totals, self._is_whole))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._counts is not None and self._world_size == 1:
            with self._guard("adding up the token counts"):
                self._add_up()
        self._counts = None

    def state_dict(self) -> dict[str, Any]:
        """Lightning saves a checkpoint on all ranks together. After an exception, totals are the last ones added up."""
        self._take_spawn_results()
        if self._counts is not None:
            self._add_up()
        return {"format": _STATE_FORMAT, "totals": list(self._totals), "is_whole": self._is_whole}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if is_readable(state_dict, _STATE_FORMAT):
            self._totals = list(state_dict["totals"])
            self._is_whole = state_dict["is_whole"]
