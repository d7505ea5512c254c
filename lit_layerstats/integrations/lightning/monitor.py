"""`LayerStatsMonitor`, the callback for Lightning's Trainer."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lit_layerstats._failures import warn
from lit_layerstats._pickle_migration import public
from lit_layerstats.capture.patches import outside_the_compiler
from lit_layerstats.checks import Finding
from lit_layerstats.engine.checkpoints import before_checkpoint_after_run
from lit_layerstats.engine.engine import Engine
from lit_layerstats.engine.results import Results
from lit_layerstats.engine.settings import Settings
from lit_layerstats.history.folder import without_credentials
from lit_layerstats.integrations.base import Integration, take_plain_state, to_plain_state
from lit_layerstats.integrations.lightning import trainer_access
from lit_layerstats.integrations.lightning.base import Callback, SpawnResults, publish, trim_for_spawn
from lit_layerstats.integrations.lightning.trainer_access import ends_step, logged_values, uncollected_values
from lit_layerstats.integrations.migrations import migrated_monitor_state
from lit_layerstats.layout.inventory import ties_of
from lit_layerstats.sinks import SINKS
from lit_layerstats.tensors.containers import find_holders
from lit_layerstats.tensors.masks import HIDDEN_BATCH

_OF_THIS_PROCESS = (
    "_was_copied",
    "_keeps_results",
    "_hides_its_batches",
    "_has_later_step_hooks",
    "_has_recorded_while_compiled",
    "_ties",
    "_lasting",
)


class LoggedValues:
    """Owns, for one fit, the values that have been passed on, and the step that new ones belong to.

    Lightning collects a batch's or an epoch's values only after its last hook, so they are found in a later one.
    """

    def __init__(self, trainer: Trainer, engine: Engine) -> None:
        self._trainer = trainer
        self._engine = engine
        self._seen: dict[str, Any] = {}
        self._step: int | None = None

    def pass_on(self, *, next_step: int | None = None, after_validation: bool = False) -> None:
        """Those from before the first step, as of the sanity check, are dropped."""
        present = logged_values(self._trainer)
        if new := {name: value for name, value in present.items() if self._seen.get(name) is not value}:
            self._seen = dict(present)
            if self._step is not None:
                # A validation between two micro-batches sees the weights of the step before.
                step = max(0, self._step - (after_validation and not ends_step(self._trainer)))
                self._add(step, new)
        self._step = self._step if next_step is None else next_step

    def pass_on_early(self) -> None:
        """A checkpoint is saved before the values of its batch or epoch are collected, and no resume logs them."""
        self.pass_on()
        if self._step is not None and self._trainer.training:
            self._add(self._step, uncollected_values(self._trainer))

    def _add(self, step: int, values: dict[str, Any]) -> None:
        self._engine.add_scalars(step, {name: value for name, value in values.items() if name not in ("epoch", "step")})

    def pass_over(self) -> None:
        """Drop what is new, such as the values of single validation batches."""
        self._seen = dict(logged_values(self._trainer))


@public()
class LayerStatsMonitor(Callback, Integration):
    """Watch a model train under Lightning: log statistics of every layer, and name the layer that goes wrong.

    Pass it to the Trainer as a callback. It sends the statistics to the Trainer's loggers, warns of each fault that a
    check finds, and writes the history from which `make_report` draws the run.

    Every argument is optional. docs/monitor.md explains each of them.

    Example:
        >>> import lightning as L
        >>> import torch
        >>> from lit_layerstats import LayerStatsMonitor
        >>> class Model(L.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.layers = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
        ...     def training_step(self, x):
        ...         return self.layers(x).square().mean()
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters(), lr=0.01)
        >>> monitor = LayerStatsMonitor(every_n_train_steps=2, verbose=False)
        >>> trainer = L.Trainer(max_steps=2, callbacks=[monitor], enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=8))
        >>> monitor.latest["model/grad/norm_l2"] > 0
        True
        >>> monitor.findings
        []
    """

    # It owns the results of its last fit, and during a fit the engine that it passes Lightning's events on to.

    _engine: Engine | None = None
    _logged: LoggedValues
    _training_step: trainer_access.TrainingStepPatch
    _was_copied = False
    _keeps_results = False
    _hides_its_batches = False
    _has_later_step_hooks = False
    _ties: tuple[tuple[str, str], ...] = ()
    _lasting: Mapping[str, Any] = MappingProxyType({})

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
        stop_on: Sequence[str] | str = (),
        history: bool = True,
        dirpath: str | os.PathLike[str] | None = None,
        verbose: bool = True,
        modules: Sequence[str] | None = None,
        attention_queries: int | None = 256,
        extra_checks: Sequence[Any] | Mapping[str, Any] | None = None,
        on_finding: Sequence[Callable[[Finding], Any] | str] | Callable[[Finding], Any] | str | None = None,
        skip_on: Sequence[str] = (),
        replay: bool = True,
        save_batches: bool | None = None,
        upload_report: bool = False,
    ) -> None:
        arguments = locals()
        self._settings = Settings.of({name: arguments[name] for name in Settings.__dataclass_fields__})
        self.prefix = prefix
        self._own_results = Results()
        self._spawn_results = SpawnResults()

    @property
    def _results(self) -> Results:
        self._own_results = self._spawn_results.receive() or self._own_results
        return self._own_results

    def _read_results(self) -> Results:
        if self._was_copied and self._results.layout is None:
            place = without_credentials(self._settings.dirpath or "<log_dir>/layerstats")
            warn(
                "this LayerStatsMonitor has never run, but it was copied, as some libraries do with their callbacks. "
                "The copy has the results: look in the fitted model's `trainer.callbacks`, or open the history with "
                f"load_history or `lit-layerstats report`, in {place}"
            )
        return self._results

    def _state(self, *, is_copy: bool) -> dict[str, Any]:
        others = self._state_without(
            "_engine", "_logged", "_training_step", "_settings", "_own_results", *_OF_THIS_PROCESS
        )
        return others | to_plain_state(self._settings, self._results, is_copy=is_copy)

    def __getstate__(self) -> dict[str, Any]:
        return self._state(is_copy=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state) if "arguments" in state else migrated_monitor_state(state)
        self._settings, self._own_results = take_plain_state(state)
        super().__setstate__(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> "LayerStatsMonitor":
        self._was_copied = True
        twin = type(self).__new__(type(self))
        memo[id(self)] = twin
        twin.__setstate__(copy.deepcopy(self._state(is_copy=True), memo))
        return twin

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        """The first thing that transformers' Trainer calls."""
        raise TypeError(
            "LayerStatsMonitor is for Lightning's Trainer. For transformers' Trainer, pass "
            "lit_layerstats.integrations.transformers.LayerStatsCallback(), which takes the same arguments"
        )

    def on_after_setup(self, *args: Any, **kwargs: Any) -> None:
        """The first thing that Fabric calls."""
        warn(
            "LayerStatsMonitor is for Lightning's Trainer, and does nothing under Fabric. Put the loop inside "
            "`with lit_layerstats.watch(model, optimizer, log=fabric.log_dict) as watcher:`, and call watcher.step()"
        )

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        # Testing from a checkpoint loads the callbacks' state too, which is older than what the fit has found.
        self._keeps_results = stage != "fit" and self._results.layout is not None
        if stage == "fit":
            self._ties = ties_of(pl_module)
            # A second fit that goes on counting steps goes on in the same history.
            earlier = self._results
            self._own_results = Results()
            if 0 <= earlier.last_step < trainer_access.current_step(trainer):
                self._own_results.history = earlier.history

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._keeps_results = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        unreadable = trainer_access.unreadable_sources(trainer)
        settings = self._settings
        absent = [name for name in settings.sources if name in unreadable]
        if absent:
            settings = replace(settings, sources=tuple(name for name in settings.sources if name not in absent))
        engine = Engine(trainer_access.LightningAdapter(trainer, self._ties), settings, self._results, SINKS)
        self._engine = engine
        self._logged = LoggedValues(trainer, engine)
        if absent:
            names = ", ".join(f"`{name}`" for name in absent)
            why = "; ".join(dict.fromkeys(unreadable[name] for name in absent))
            engine.warn_once("unreadable", f"this run has no {names} keys, nor the checks that need them: {why}")
        if trainer_access.ranks_of(trainer).world_size < trainer.world_size:
            engine.warn_once("ranks", "this strategy doesn't use torch.distributed, so statistics are rank 0's own")
        if self._settings.stop_on and (trainer.min_epochs or trainer.min_steps):
            engine.warn_once("stop", "stop_on can't end the run before the Trainer's min_epochs and min_steps are met")
        self._hides_its_batches = trainer_access.hides_its_batches(trainer)
        self._has_later_step_hooks = trainer_access.has_later_step_hooks(trainer)
        if self._hides_its_batches or not pl_module.automatic_optimization:
            engine.keep_model_calls()
        self._training_step = trainer_access.TrainingStepPatch(trainer, engine.run_call)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if not (engine := self._engine):
            return
        step = trainer_access.current_step(trainer)
        self._logged.pass_on(next_step=step)
        if self._hides_its_batches:  # Callbacks are shown the batch before.
            batch = HIDDEN_BATCH if find_holders(batch, ("attention_mask", "sequence_ids")) else None
            batch_idx = trainer_access.next_batch_index(trainer)
        position = (trainer.current_epoch, batch_idx)
        engine.start_batch(step, batch, position, is_automatic=pl_module.automatic_optimization)
        if engine.settings.judges_steps and pl_module.automatic_optimization and not self._hides_its_batches:
            self._training_step.put_on()

    # Under manual optimization these three run inside `training_step`, which may be compiled.
    @outside_the_compiler
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._engine:
            self._engine.before_backward(loss)

    @outside_the_compiler
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._engine:
            self._engine.after_backward()

    @outside_the_compiler
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._engine:
            bare = trainer_access.bare_optimizer(optimizer)
            self._engine.before_step(bare, are_gradients_final=not self._has_later_step_hooks)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not (engine := self._engine):
            return
        engine.end_batch()
        if pl_module.automatic_optimization and isinstance(loss := (outputs or {}).get("loss"), Tensor):
            engine.add_loss(loss, is_copy=True, divided_by=trainer.accumulate_grad_batches)
        if trainer_access.ends_step(trainer):
            self._warn_of_compiled_records(engine)
            earlier = self._own_results.latest
            outcome = engine.end_step()
            if outcome.values is not None:
                with engine.guard("filling callback_metrics"):
                    publish(trainer, outcome.values, earlier)
            trainer.should_stop |= outcome.should_stop

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._engine:  # A batch that the module skips has a start and no end.
            self._engine.end_batch()
            self._logged.pass_on()

    on_train_epoch_end = on_validation_start

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._engine:
            self._engine.see_validation_batch(batch, dataloader_idx, batch_idx)

    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        if self._engine:
            self._engine.end_validation_batch()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._engine:
            self._logged.pass_over()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._engine:
            self._logged.pass_on(after_validation=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._engine:
            self._engine.end_batch()
            self._logged.pass_on()
            self._engine.conclude()
            self._engine.flush()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        engine = self._engine
        self._engine = None
        if engine:
            self._forget_fit(engine)
            engine.close()
        if engine and trainer.is_global_zero:
            trim_for_spawn(trainer, self._results.latest)
            with engine.guard("handing the results back from a spawned process"):
                self._spawn_results.send(self._results)

    def _forget_fit(self, engine: Engine) -> None:
        self._lasting = engine.lasting_for_checkpoints()
        self._training_step.take_off()
        del self._training_step
        del self._logged

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        engine = self._engine
        self._engine = None
        self._keeps_results = False
        if engine:
            self._logged.pass_on()
            self._forget_fit(engine)
            engine.abort(exception)

    def state_dict(self) -> dict[str, Any]:
        if self._engine:
            with self._engine.guard("keeping what was logged"):
                self._logged.pass_on_early()
            self._engine.before_checkpoint()
        return self._results.to_state()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """After a fit, `state_dict` knows no model."""
        states = checkpoint.get("callbacks", {})
        if self._engine or self.state_key not in states or self._results.layout is None:
            return
        adapter = trainer_access.LightningAdapter(trainer, self._ties)
        step = trainer_access.current_step(trainer) - 1
        before_checkpoint_after_run(adapter, self._settings, self._results, dict(self._lasting), step)
        states[self.state_key] = self._results.to_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._keeps_results:
            self._results.load(state_dict)
