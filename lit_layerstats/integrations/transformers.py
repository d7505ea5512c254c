"""The callback for transformers' Trainer, which logs through the callbacks that `report_to` makes."""

import copy
import inspect
import logging
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from lit_layerstats._extras import require
from lit_layerstats.engine.engine import Engine
from lit_layerstats.engine.keeping import Call
from lit_layerstats.engine.results import Results
from lit_layerstats.engine.schedule import is_due
from lit_layerstats.engine.settings import Settings
from lit_layerstats.integrations.base import Integration, take_plain_state, to_plain_state
from lit_layerstats.integrations.loop import TorchAdapter
from lit_layerstats.integrations.migrations import migrated_callback_state
from lit_layerstats.sinks import SINKS
from lit_layerstats.sinks.services import MlflowRun
from lit_layerstats.stats.base import LoopInfo
from lit_layerstats.stats.snapshot import Position

transformers = require("transformers", extra="examples", purpose="LayerStatsCallback")

_STATE_KEY = "lit_layerstats"
# TRL's trainers for reinforcement learning have these arguments. They train on a batch several times.
_SETTINGS_FOR_REUSE = ("num_iterations", "steps_per_generation", "num_ppo_epochs")
# The attributes that a pickle holds in another form, or not at all.
_NOT_PICKLED = (
    "_settings",
    "_results",
    "_state_key",
    "_engine",
    "_reporters",
    "_at_exit",
    "_batches_in_epoch",
    "_position",
    "_validation_loader",
    "_validation_batch",
)


class Reporter:
    """A logger that hands values to one of the callbacks of `report_to`.

    Some of them count each call of `on_log` as a step. So where the Trainer is about to log, our values join its own.
    """

    def __init__(self, callback: Any, args: Any, state: Any, given: dict[str, Any]) -> None:
        self.__qualname__ = type(callback).__name__
        self.control: Any = None
        """The Trainer's, as of the present step."""
        self._callback = callback
        self._args = args
        self._state = state
        self._given = given
        self._waiting: dict[str, float] = {}
        self._inner: Any = None
        self._replaced: Any = None
        self._mlflow_run: MlflowRun | None = None

    def __call__(self, values: dict[str, float], step: int) -> None:
        if (task := getattr(self._callback, "_clearml_task", None)) is not None:
            # ClearML's callback would draw all keys in the one chart `train`, with the loss.
            for key, value in values.items():
                title, _, series = key.rpartition("/")
                task.get_logger().report_scalar(title=title, series=series, value=value, iteration=step)
            return
        if not self._waiting and values:
            self._replaced = vars(self._callback).get("on_log")
            self._inner = self._callback.on_log
            self._callback.on_log = self._on_trainers_log
        self._waiting |= values
        if not getattr(self.control, "should_log", False):
            self.send_waiting()

    def _take_waiting(self) -> dict[str, float]:
        values = self._waiting
        self._waiting = {}
        if values and vars(self._callback).get("on_log") == self._on_trainers_log:
            del self._callback.on_log
            if self._replaced is not None:
                self._callback.on_log = self._replaced
        return values

    def _on_trainers_log(self, args: Any, state: Any, control: Any, logs: Any = None, **given: Any) -> Any:
        values = self._take_waiting()
        with _without_prefix(values):
            return self._inner(args, state, control, logs={**values, **(logs or {})}, **given)

    def send_waiting(self) -> None:
        """For values that no log of the Trainer's has come for."""
        if values := self._take_waiting():
            with _without_prefix(values), _without_next_step(getattr(self._callback, "live", None)):
                self._inner(self._args, self._state, self.control, logs=values, **self._given)

    def service(self) -> Any:
        """What the callback writes to, for all that `on_log` doesn't take."""
        callback = self._callback
        if hasattr(callback, "_ml_flow"):  # It ends its run before our last words.
            self._mlflow_run = self._mlflow_run or MlflowRun.active()
            return self._mlflow_run
        wandb = getattr(callback, "_wandb", None)
        return getattr(callback, "tb_writer", None) or getattr(wandb, "run", None) or callback


@contextmanager
def _without_prefix(ours: Mapping[str, float]) -> Iterator[None]:
    """The callbacks put `train/` before every key with one function, where hundreds of ours would bury the loss."""
    module = transformers.integrations.integration_utils
    rewrite = module.rewrite_logs

    def rewrite_others(logs: Mapping[str, Any]) -> dict[str, Any]:
        others = rewrite({key: value for key, value in logs.items() if key not in ours})
        return {**{key: value for key, value in logs.items() if key in ours}, **others}

    module.rewrite_logs = rewrite_others
    try:
        yield
    finally:
        module.rewrite_logs = rewrite


@contextmanager
def _without_next_step(live: Any) -> Iterator[None]:
    """DVCLive's only step axis is its count of logs, so ours go to the step of the Trainer's next one."""
    if live is None:
        yield
        return
    live.next_step = lambda: None
    try:
        yield
    finally:
        del live.next_step


def _is_about_other_callbacks(record: logging.LogRecord) -> bool:
    """With `restore_callback_states_from_checkpoint`, the Trainer says that it ignores our state, which we restore."""
    start, _, listed = str(record.msg).removesuffix(")").partition("Ignoring. (")
    if not start.startswith("Checkpoint included callbacks"):
        return True
    others = [name for name in listed.split(", ") if not name.startswith(_STATE_KEY)]
    record.msg = f"{start}Ignoring. ({', '.join(others)})"
    return bool(others)


logging.getLogger("transformers.trainer").addFilter(_is_about_other_callbacks)


class _TransformersAdapter(TorchAdapter):
    name = "LayerStatsCallback"
    first_step = 1  # The Trainer logs a step's loss under the number of steps that are done.
    patience_seconds = 600.0
    reduces_gradients = True
    is_in_lockstep = True

    def __init__(self, args: Any, state: Any, model: Any, optimizer: Any, loggers: list[Any], batches: Any) -> None:
        super().__init__(model, [optimizer], None, loggers)
        self._args = args
        self._loader = batches
        self._interval = 0
        has_length = hasattr(getattr(batches, "dataset", None), "__len__")
        self.batches_in_epoch = len(batches) if has_length else None
        if args.logging_strategy == "steps":
            self._interval = state.logging_steps
        elif args.logging_strategy == "epoch":
            self._interval = state.max_steps
            if has_length:
                self._interval = math.ceil(len(batches) / args.gradient_accumulation_steps)

    @property
    def words(self) -> Mapping[str, str]:
        return {
            "replay": "Look at the code between compute_loss and the backward pass.",
            "clip": "max_grad_norm=1.0",
            "mixed": "bf16=True with a model that is loaded in float32",
            "train": "model.train(), and check that no callback or override of train() turns it off",
            "schedule": "check warmup_steps and lr_scheduler_type against max_steps",
            "sampler": "the Trainer's own data loader, or split an iterable dataset by rank",
        }

    def loop_info(self) -> LoopInfo:
        return LoopInfo(
            loader=self._loader,
            micro_batches=self._args.gradient_accumulation_steps,
            reuses_batches=any(hasattr(self._args, name) for name in _SETTINGS_FOR_REUSE),
        )

    def is_logged(self, step: int) -> bool:
        return is_due(step, self._interval) or (step == 1 and self._args.logging_first_step)

    def folder(self) -> str | None:
        return str(self._args.output_dir)

    def incidents_folder(self, dirpath: str | None) -> Path | None:
        """`push_to_hub` uploads all of `output_dir` but what begins with an underscore at its top."""
        return super().incidents_folder(None)

    def hyperparameters(self) -> Mapping[str, Any]:
        return {"args": self._args.to_dict(), **super().hyperparameters()}


class LayerStatsCallback(transformers.TrainerCallback, Integration):  # type: ignore[misc, name-defined]
    """Watch a model train under transformers' Trainer, as `LayerStatsMonitor` does under Lightning.

    Pass it to the Trainer as a callback. It sends the statistics to the integrations in `report_to`, and writes the
    history under `output_dir`. See docs/loops.md.

    Args:
        options: The arguments of `LayerStatsMonitor`. `every_n_train_steps` defaults to the Trainer's `logging_steps`.

    Example:
        >>> import torch
        >>> from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        >>> from lit_layerstats.integrations.transformers import LayerStatsCallback
        >>> model = GPT2LMHeadModel(GPT2Config(vocab_size=99, n_embd=16, n_layer=2, n_head=2))
        >>> rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(99, (8, 16))]
        >>> arguments = TrainingArguments("out", max_steps=1, report_to="none", disable_tqdm=True)
        >>> callback = LayerStatsCallback(every_n_train_steps=1, verbose=False)
        >>> output = Trainer(model, arguments, train_dataset=rows, callbacks=[callback]).train()
        {'train_runtime': ...}
        >>> callback.latest["layer_1/grad/rms"] > 0
        True
    """

    # It owns the results of its last run, and during a run the engine that it passes the Trainer's events on to.

    def __init__(self, **options: Any) -> None:
        self._settings = Settings.of(options)
        self._results = Results()
        self._forget_run()

    def _forget_run(self) -> None:
        self._engine: Engine | None = None
        self._reporters: list[Reporter] = []
        self._at_exit: Any = None
        self._batches_in_epoch: int | None = None
        self._position: Position = (None, None)
        self._validation_loader = 0
        self._validation_batch = 0

    @property
    def _state_key(self) -> str:
        return f"{_STATE_KEY} {self._settings.prefix}".strip()

    def _read_results(self) -> Results:
        return self._results

    def _state(self, *, is_copy: bool) -> dict[str, Any]:
        others = {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}
        return others | to_plain_state(self._settings, self._results, is_copy=is_copy)

    def __getstate__(self) -> dict[str, Any]:
        return self._state(is_copy=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "arguments" not in state:
            state |= migrated_callback_state(state)
        self._settings, self._results = take_plain_state(state)
        self.__dict__.update({name: value for name, value in state.items() if name not in _NOT_PICKLED})
        self._forget_run()

    def __deepcopy__(self, memo: dict[int, Any]) -> "LayerStatsCallback":
        twin: LayerStatsCallback = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self._state(is_copy=True), memo))
        return twin

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._abort()  # The Trainer may be starting again, as when it looks for a batch size that fits.
        stored = state.stateful_callbacks.get(self._state_key) if state.global_step else None
        self._results = Results.from_text(stored) if stored else Results()
        trainer = _calling_trainer()
        wrapped = getattr(trainer, "model_wrapped", None)
        self._reporters = [Reporter(callback, args, state, given) for callback in _reporting_callbacks(trainer)]
        model = given["model"] if wrapped is None else wrapped
        adapter = _TransformersAdapter(
            args, state, model, given["optimizer"], self._reporters, given.get("train_dataloader")
        )
        self._engine = Engine(adapter, self._settings, self._results, SINKS)
        self._at_exit = weakref.finalize(self, self._engine.abort)
        self._batches_in_epoch = adapter.batches_in_epoch
        _Around.join(trainer, "_run_epoch", on_error=self._abort)
        _Around.join(trainer, "training_step", on_result=self._on_loss, around=self._around_training_step)
        _Around.join(trainer, "prediction_step", around=self._around_prediction_step)
        _Around.join(trainer, "compute_loss", around=partial(self._around_compute_loss, trainer))

    def _around_training_step(self, train: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._engine and len(args) > 1:
            self._engine.see_loaded_batch(args[1])
        return train(*args, **kwargs)

    def _around_prediction_step(self, predict: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._engine and len(args) > 1:
            self._engine.see_validation_batch(args[1], self._validation_loader, self._validation_batch)
            self._validation_batch += 1
        try:
            return predict(*args, **kwargs)
        finally:
            if self._engine:
                self._engine.end_validation_batch()

    def _around_compute_loss(self, trainer: Any, compute: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._engine is None or len(args) < 2:
            return compute(*args, **kwargs)
        # Subclasses such as TRL's keep running metrics among their attributes.
        call = Call(compute, args, kwargs, lambda args, kwargs: args[1], is_whole=True, owners=(vars(trainer),))
        return self._engine.run_call(call)

    def _on_loss(self, loss: Any) -> None:
        if self._engine and isinstance(loss, Tensor):
            epoch, batch = self._position
            self._engine.add_loss(loss, self._position)
            self._position = (None, None) if epoch is None or batch is None else (epoch, batch + 1)
            self._engine.move_to(self._position)

    def _send_waiting_values(self, engine: Engine) -> None:
        for reporter in self._reporters:
            with engine.guard(f"logging to {reporter.__qualname__}"):
                reporter.send_waiting()

    def _abort(self, error: BaseException | None = None) -> None:
        engine = self._engine
        if engine:
            self._send_waiting_values(engine)
            self._engine = None
            if self._at_exit.detach():
                engine.abort(error)

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._engine:
            self._send_waiting_values(self._engine)
            self._validation_loader = 0
            self._validation_batch = 0
            length = self._batches_in_epoch
            self._position = divmod(round((state.epoch or 0) * length), length) if length else (None, None)
            # An older Trainer has no `_run_epoch`, and then an error in a pass is the only sign that the run has ended.
            self._engine.start_step(state.global_step + 1, self._position, on_error=self._engine.abort)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._engine:
            self._engine.note_learning_rate(given["optimizer"])

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._engine:
            for reporter in self._reporters:
                reporter.control = control
            self._warn_of_compiled_records(self._engine)
            control.should_training_stop |= self._engine.end_step().should_stop
            if control.should_training_stop:  # By `on_train_end`, the loggers have closed.
                self._engine.conclude()
            self.on_epoch_end(args, state, control)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **given: Any) -> None:
        if self._engine and logs:
            self._engine.add_scalars(state.global_step, {k: v for k, v in logs.items() if k != "epoch"})

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if control.should_save:
            self._store_results(state, may_be_saved=True)

    def on_evaluate(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._validation_loader += 1
        self._validation_batch = 0
        self._store_results(state, may_be_saved=control.should_save or args.save_strategy == "best")

    def _store_results(self, state: Any, *, may_be_saved: bool) -> None:
        """Put them where a checkpoint will take them from."""
        if not self._engine:
            return
        if may_be_saved:
            self._engine.before_checkpoint()
        else:
            self._engine.flush()
        stored = replace(self._results, latest={}, layout=None, last_step=-1)
        state.stateful_callbacks[self._state_key] = stored.to_text()

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        engine = self._engine
        self._engine = None
        if engine:
            self._at_exit.detach()
            self._send_waiting_values(engine)
            self._reporters = []
            _Around.leave(_calling_trainer())
            engine.close()


class _Around:
    """The Trainer tells no callback of an exception or of a batch's loss, so in a run this patches a method."""

    _NAMES = ("_run_epoch", "training_step", "prediction_step", "compute_loss")

    def __init__(self, trainer: Any, name: str) -> None:
        self._trainer = trainer
        self.__wrapped__ = getattr(trainer, name)
        self._was_own = name in vars(trainer)
        self._on_error: list[Callable[[BaseException], None]] = []
        self._call: Callable[..., Any] = self.__wrapped__
        self._on_result: list[Callable[[Any], None]] = []

    @classmethod
    def join(cls, trainer: Any, name: str, on_error: Any = None, on_result: Any = None, around: Any = None) -> None:
        if hasattr(trainer, name):
            if not isinstance(getattr(trainer, name), cls):
                setattr(trainer, name, cls(trainer, name))
            patch = getattr(trainer, name)
            patch._on_error += filter(None, [on_error])
            patch._on_result += filter(None, [on_result])
            if around is not None:
                patch._call = partial(around, patch._call)

    @classmethod
    def leave(cls, trainer: Any) -> None:
        for name in cls._NAMES:
            if isinstance(present := getattr(trainer, name, None), cls):
                delattr(trainer, name)
                if present._was_own:
                    setattr(trainer, name, present.__wrapped__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            result = self._call(*args, **kwargs)
        except BaseException as error:
            if self._on_error:
                self.leave(self._trainer)
            for on_error in self._on_error:
                on_error(error)
            raise
        for on_result in self._on_result:
            on_result(result)
        return result


def _calling_trainer() -> Any:
    """A callback is given neither its Trainer nor the other callbacks, so the Trainer is found on the call stack."""
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), transformers.Trainer):
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def _reporting_callbacks(trainer: Any) -> list[Any]:
    """The callbacks of `report_to`. Going through `Trainer.log` would also print every key, and store it."""
    kinds = tuple(transformers.integrations.INTEGRATION_TO_CALLBACK.values())
    return [each for each in trainer.callback_handler.callbacks if isinstance(each, kinds)] if trainer else []
