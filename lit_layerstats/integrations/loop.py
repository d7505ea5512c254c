"""`watch`: the monitor for plain PyTorch loops, Fabric and Accelerate."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lit_layerstats._pickle_migration import public
from lit_layerstats.capture.modules import fsdp2_mesh_size
from lit_layerstats.capture.patches import outside_the_compiler
from lit_layerstats.engine.adapter import LoopAdapter
from lit_layerstats.engine.auto_step import AutoStep
from lit_layerstats.engine.engine import Engine
from lit_layerstats.engine.keeping import Call
from lit_layerstats.engine.results import Results, is_readable
from lit_layerstats.engine.schedule import is_due
from lit_layerstats.engine.settings import Settings
from lit_layerstats.integrations.base import Integration
from lit_layerstats.sinks import SINKS
from lit_layerstats.sinks.history import is_number
from lit_layerstats.sinks.loggers import is_logger
from lit_layerstats.tensors.distributed import Ranks
from lit_layerstats.tensors.model_view import ModelView
from lit_layerstats.tensors.shards import is_dtensor
from lit_layerstats.tensors.training import Training

_INTERVAL = 50
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_USERS_WATCHERS: "weakref.WeakSet[Watcher]" = weakref.WeakSet()


class TorchAdapter(LoopAdapter):
    """For any loop that is plain PyTorch underneath.

    It owns the model, its optimizers without Fabric's or Accelerate's wrappers, and their loss scaler.
    """

    name = "watch"
    patience_seconds = 20.0  # Many loops run their logging on rank 0 alone, and then the others never come.
    reduces_gradients = False

    def __init__(self, model: nn.Module, optimizers: Sequence[Any], scaler: Any, loggers: Sequence[Any]) -> None:
        self._model = model
        self._scaler = scaler
        self._optimizers: list[Any] = []
        for optimizer in optimizers:
            while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
                precision = getattr(vars(optimizer).get("_strategy"), "precision", None)  # Fabric's
                self._scaler = self._scaler or vars(optimizer).get("scaler") or getattr(precision, "scaler", None)
                optimizer = inner
            self._optimizers.append(optimizer)
        self.is_distributed = dist.is_available() and dist.is_initialized()
        self.is_global_zero = not self.is_distributed or dist.get_rank() == 0
        self._loggers = loggers if self.is_global_zero else ()

    def model(self) -> nn.Module:
        return self._model

    def optimizers(self) -> Sequence[Any]:
        return self._optimizers

    def drop_optimizers(self, dropped: Sequence[Any]) -> None:
        self._optimizers = [each for each in self._optimizers if each not in dropped]

    def scaler(self) -> Any:
        return self._scaler

    def device(self, view: ModelView) -> torch.device:
        """Where the activations are: an accelerator that has a parameter, or to which offloaded ones are brought."""
        return next((p.device for p in view.parameters if not (p.is_cpu or p.is_meta)), self.device_of_loss)

    def ranks(self, view: ModelView) -> Ranks:
        """The ranks of a parameter's mesh that FSDP doesn't spread the data over work on the same batch."""
        if not self.is_distributed:
            return Ranks()
        meshes = [p.device_mesh.size() for p in list[Any](view.parameters) if is_dtensor(p)]
        data = max([1, *map(fsdp2_mesh_size, view.inventory.every_module)])
        return Ranks(dist.get_rank(), dist.get_world_size(), max(1, max(meshes, default=1) // data))

    def training(self, view: ModelView, ranks: Ranks) -> Training:
        return Training(view, ranks, self.device(view), self._scaler, reduces=self.reduces_gradients)

    def is_logged(self, step: int) -> bool:
        return is_due(step + 1, _INTERVAL)

    def loggers(self) -> Sequence[Any]:
        return self._loggers

    def folder(self) -> str | None:
        folders = (getattr(logger, "log_dir", None) for logger in self._loggers)
        return str(next(filter(None, folders), "."))


def watch(
    model: nn.Module,
    optimizer: Any = None,
    *,
    scaler: Any = None,
    log: Any = None,
    auto_step: bool = False,
    **options: Any,
) -> "Watcher":
    """Watch a model train in a loop of your own: plain PyTorch, Fabric or Accelerate.

    Put the loop inside `with watch(...) as watcher:`, and end each optimizer step with `watcher.step()`. You get the
    same statistics, findings and history as from `LayerStatsMonitor`. See docs/loops.md.

    Args:
        model: The model, after any wrapping by DDP, FSDP, `torch.compile`, Fabric or Accelerate.
        optimizer: One optimizer, or a list of them. With None, each is found when it first steps.
        scaler: Your `GradScaler`. One that Fabric or Accelerate holds is found without this.
        log: Where the statistics go: a function `(values, step)`, a Lightning logger, a `SummaryWriter`, a W&B run, or
            a list of those. Only rank 0 logs.
        auto_step: Whether the optimizer's own steps end each step, for a loop in which you can't call `step()`. The
            loss is then the sum of what `backward()` was called on. The watcher lasts until it is closed or Python
            exits.
        options: The arguments of `LayerStatsMonitor`. `every_n_train_steps` defaults to 50.

    Returns:
        A `Watcher`, which holds the results.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from lit_layerstats import watch
        >>> model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3)))
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        >>> with watch(model, optimizer, every_n_train_steps=2, verbose=False) as watcher:
        ...     for x in torch.randn(2, 8, 4):
        ...         loss = model(x).square().mean()
        ...         loss.backward()
        ...         optimizer.step()
        ...         optimizer.zero_grad()
        ...         watcher.step(loss)
        >>> watcher.latest["layer_1/grad/rms"] > 0
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}. Put several in an nn.ModuleDict")
    optimizers = _several(optimizer.values() if isinstance(optimizer, Mapping) else optimizer)
    if wrong := [each for each in optimizers if not (hasattr(each, "param_groups") and hasattr(each, "state"))]:
        raise TypeError(f"optimizer must be a torch optimizer, a list of them or None; got {type(wrong[0]).__name__}")
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise TypeError(f"scaler must be a torch.amp.GradScaler or None; got {type(scaler).__name__}")
    loggers = [log] if is_logger(log) else _several(log)
    if wrong := [each for each in loggers if not is_logger(each)]:
        raise TypeError(
            "log must be a function (values, step), a Lightning logger, a SummaryWriter, a W&B run, or a list of "
            f"those; got {type(wrong[0]).__name__}. For Fabric pass fabric.log_dict, and for Accelerate accelerator.log"
        )
    if not isinstance(auto_step, bool):
        raise TypeError(f"auto_step must be True or False; got {auto_step!r}")
    watcher = Watcher(TorchAdapter(model, optimizers, scaler, loggers), Settings.of(options), auto_step=auto_step)
    _USERS_WATCHERS.add(watcher)
    return watcher


def watched_by_user() -> set[int]:
    """The ids of the parameters that an open watcher from `watch` has."""
    return {key for each in _USERS_WATCHERS if each._engine is not None for key in each._engine.view.rows}


def _close(engine: Engine, auto_step: AutoStep | None, ranks_had_joined: bool) -> None:
    try:
        if auto_step is not None:
            auto_step.close()
            if not ranks_had_joined or dist.is_initialized():
                auto_step.finish_step()
                auto_step.warn_if_idle()
            elif auto_step.is_waiting:
                engine.end_step_alone()
    finally:
        engine.close()


def _data_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """The arguments without the models and optimizers among them."""
    data = [each for each in args if not isinstance(each, nn.Module | torch.optim.Optimizer)]
    if kwargs:
        return dict([*enumerate(data), *kwargs.items()])
    return data[0] if len(data) == 1 else tuple(data)


def _several(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


@public()
class Watcher(Integration):
    """The monitor of a loop of your own: you tell it where each step ends, and read its results.

    Get one from `watch`. Use it in a `with` block, or call `close()` when training ends.

    Example:
        Save the watcher's state with your checkpoint, so that a resume goes on in the same history:

        >>> import torch
        >>> from torch import nn
        >>> from lit_layerstats import watch
        >>> model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3)))
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        >>> with watch(model, optimizer, verbose=False) as watcher:
        ...     model(torch.randn(8, 4)).square().mean().backward()
        ...     optimizer.step()
        ...     watcher.step()
        ...     watcher.add_scalars({"val_loss": 0.3})
        ...     checkpoint = {"model": model.state_dict(), "watcher": watcher.state_dict()}
        >>> checkpoint["watcher"]["step"]
        1
    """

    # It owns the results and the count of steps, and until `close` the engine.

    _auto_step: AutoStep | None = None

    def __init__(self, adapter: TorchAdapter, settings: Settings, *, auto_step: bool = False) -> None:
        self._results = Results()
        self._step = 0
        self._should_stop = False
        self._engine = Engine(adapter, settings, self._results, SINKS)
        if auto_step:
            self._auto_step = AutoStep(adapter, self._engine, partial(self._end_step, self._engine, None))
        # The engine doesn't refer to the watcher, so one that is dropped, or still open at exit, is closed too.
        # `AutoStep` does, since nobody has a reason to keep such a watcher.
        self._closer = weakref.finalize(self, _close, self._engine, self._auto_step, adapter.is_distributed)
        self._engine.keep_model_calls()
        self._engine.start_step(self._step)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is a closed watcher with the results so far. The original goes on watching its own model."""
        return {"results": self._results.to_text(), "step": self._step, "should_stop": self._should_stop}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._results = Results.from_text(state["results"])
        self._step = state["step"]
        self._should_stop = state["should_stop"]
        self._engine = None

    def _open_engine(self, method: str) -> Engine:
        if self._engine is None or not self._closer.alive:
            raise RuntimeError(
                f"this watcher is closed, or is a copy: call {method}() inside the `with` block, or call watch() again"
            )
        return self._engine

    def _read_results(self) -> Results:
        return self._results

    @property
    def should_stop(self) -> bool:
        """Whether your loop should end, because there is a finding that `stop_on` names.

        It turns true after the same step on all ranks that are in step.
        """
        return self._should_stop or bool(self._auto_step and self._engine and self._engine.must_stop)

    def call(
        self, function: Callable[_Arguments, _Result], /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> _Result:
        """Call `function`, which computes the loss, so that a NaN anywhere in it can be traced to its line.

        A step with a NaN is replayed. Without `call`, the replay covers only the model's own calls. The arguments count
        as the step's batch. See docs/bad-steps.md.
        """
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        if not callable(function):
            raise TypeError(
                f"call takes a function and its arguments, as in call(loss_of, batch); got {type(function)}"
            )
        call = Call(function, args, kwargs, _data_among, is_whole=True)
        result: _Result = self._open_engine("call").run_call(call)
        return result

    @outside_the_compiler
    def step(self, loss: Tensor | float | None = None) -> None:
        """End the step. Call it once after each `optimizer.step()`, and not for each micro-batch.

        Args:
            loss: The loss of the whole step. By default it is the sum of what `backward()` was called on. With
                `auto_step`, `loss` is ignored and no step is counted twice.
        """
        engine = self._open_engine("step")
        if loss is not None and not isinstance(loss, Tensor | Real):
            raise TypeError(f"loss must be a tensor, a number or None; got {type(loss).__name__}")
        if self._auto_step is None:
            self._end_step(engine, loss)
        else:
            self._auto_step.finish_step()

    def _end_step(self, engine: Engine, loss: Tensor | float | None) -> None:
        self._warn_of_compiled_records(engine)
        try:
            self._should_stop |= engine.end_step(loss).should_stop
        finally:
            self._step += 1
            self._start_step(engine)

    def _start_step(self, engine: Engine) -> None:
        if self._closer.alive:
            engine.start_step(self._step)

    @outside_the_compiler
    def add_scalars(self, values: Mapping[str, Tensor | float]) -> None:
        """Keep numbers of your own, such as a validation loss, in the history, under the step that ended last."""
        engine = self._open_engine("add_scalars")
        if not isinstance(values, Mapping) or not all(isinstance(k, str) and is_number(v) for k, v in values.items()):
            raise TypeError("values must map names to numbers or to tensors of one element, as in {'val_loss': 0.3}")
        copies = {name: v.detach().clone() if isinstance(v, Tensor) else v for name, v in values.items()}
        engine.add_scalars(max(0, self._step - 1), copies)

    @outside_the_compiler
    def read_gradients(self) -> None:
        """Say that the gradients are complete now, in a loop that makes or reduces them after `backward()`."""
        if self._engine is not None:
            self._engine.read_gradients()

    def state_dict(self) -> dict[str, Any]:
        """Return what a resume needs: the step, the findings, the checks' state and the history's folder.

        One rank may call it alone.
        """
        if self._engine is not None:
            self._engine.before_checkpoint()
        return self._results.to_state() | {"step": self._step}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a checkpoint. Call it on every rank."""
        if not isinstance(state_dict, Mapping) or not {"format", "step"} <= state_dict.keys():
            raise ValueError("state_dict must be what a watcher's state_dict() returned: it has `format` and `step`")
        state = dict(state_dict)
        if not is_readable(state):
            return
        if self._engine is not None:
            self._engine.restart()
        if self._auto_step is not None:
            self._auto_step.forget_step()
        self._results.load(state)
        self._step = state["step"]
        self._should_stop = False
        if self._engine is not None and self._closer.alive:
            self._engine.start_step(self._step)

    def close(self) -> None:
        """Take everything off the model, and finish the history. The watcher then holds only its results."""
        if self._engine is not None:
            self._engine = None
            self._auto_step = None
            self._closer()

    def __enter__(self) -> "Watcher":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None:
            self.close()
        elif (engine := self._engine) is not None and self._closer.detach():
            self._engine = None
            if self._auto_step is not None:
                self._auto_step.close()
                self._auto_step = None
            engine.abort(error)
