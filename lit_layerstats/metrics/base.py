"""A torchmetrics metric whose state is non-persistent buffers, and the registry of those that are alive."""

import builtins
import functools
import gc
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, ClassVar

import torch
import torchmetrics
from torch import Tensor, nn
from torchmetrics.utilities.data import dim_zero_cat
from torchmetrics.utilities.distributed import gather_all_tensors

from lit_layerstats._pickle_migration import public
from lit_layerstats.summary.table import upload

# Keyed by a serial number: a torchmetrics metric's hash changes with its state.
_LIVE: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_SERIALS = itertools.count()

_DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)


class _Buffers(dict[str, Tensor | None]):
    """A buffer table whose `items()` leaves the metric's states out.

    DDP's broadcast, FSDP's buffer cast and `Module._apply` all find buffers through `items()`, and each would corrupt
    a state. Look-ups by name still work.
    """

    def __init__(self, entries: dict[str, Tensor | None], states: set[str]) -> None:
        super().__init__(entries)
        self.states = states

    def items(self) -> list[tuple[str, Tensor | None]]:  # type: ignore[override]
        return [(name, self[name]) for name in self if name not in self.states]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Buffers, ({name: self[name] for name in self}, set(self.states))


class _Defaults(dict[str, Any]):
    """The states' first values, in a table that keeps the metric out of automatic compute groups.

    A `MetricCollection` updates only one of the metrics whose `_defaults.keys()` are equal and whose states are close
    after the first batch, which can be chance. A view of a dict's values is equal to nothing but itself.
    """

    def keys(self) -> Collection[str]:  # type: ignore[override]
        return {name: name for name in self}.values()


@public()
class Metric(torchmetrics.Metric):
    """The base class for a metric of your own, whose states DDP never overwrites and no cast of the model changes.

    It is a `torchmetrics.Metric` with the protocol of Cerebras's metrics: define `reset`, `update` and `compute`, and
    declare each state with `register_state`. See docs/metrics.md.

    Args:
        name: The name under which `get_all_metrics` lists it. By default that of the class.
        cumulative: Whether calling the metric returns this rank's running value, or else the batch's own value.
        kwargs: The arguments of `torchmetrics.Metric`.

    Example:
        >>> import torch
        >>> from lit_layerstats import Metric
        >>> class Total(Metric):
        ...     def reset(self):
        ...         self.register_state("total", torch.zeros(()), dist_reduce_fx="sum")
        ...     def update(self, values):
        ...         self.total += values.sum()
        ...     def compute(self):
        ...         return self.total
        >>> total = Total()
        >>> total(torch.ones(2)), total(torch.ones(3))
        (tensor(2.), tensor(5.))
    """

    # It owns its states until the next reset, and the value of `compute()` until the states change.

    __jit_unused_properties__: ClassVar[list[str]] = [*torchmetrics.Metric.__jit_unused_properties__, "num_updates"]
    _buffers: _Buffers
    _can_be_cast = True
    _has_set_dtype = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        inherited = any(issubclass(base, Metric) and base.reset is cls.reset for base in cls.__bases__)
        if not inherited:
            cls.reset = _after_base_reset(cls.reset)  # type: ignore[method-assign, assignment]

    def __init__(self, name: str | None = None, *, cumulative: bool = True, **kwargs: Any) -> None:
        if name is not None and not isinstance(name, str):
            raise ValueError(f"name must be a string or None, not {name!r}")
        super().__init__(**kwargs)
        self._buffers = _Buffers(self._buffers, set())
        self._defaults = _Defaults()
        self.name = type(self).__name__ if name is None else name
        self.cumulative = cumulative
        try:
            self.reset()
        except AttributeError as error:
            raise AttributeError(
                f"{error}. {type(self).__name__}.reset() first runs inside Metric.__init__: set what it reads "
                "before the call of super().__init__()"
            ) from error
        _LIVE[next(_SERIALS)] = self

    def register_state(
        self,
        name: str,
        tensor: Tensor,
        persistent: bool = False,
        dist_reduce_fx: str | Callable[..., Any] | None = None,
    ) -> None:
        """Declare a tensor that the metric accumulates. Call it from `__init__` or from `reset`.

        Args:
            name: The attribute that holds the state. It is also a buffer of the metric.
            tensor: The state's value after a reset. The state keeps this dtype when the model is cast.
            persistent: Whether the state goes into `state_dict()`.
            dist_reduce_fx: How ranks combine it: "sum", "mean", "min", "max", "cat" (along the first dimension), or a
                function of the stacked states. A state without one can't be synced.
        """
        if not isinstance(tensor, Tensor):
            raise ValueError(f"state {name!r} must be a tensor, not {type(tensor).__name__}: wrap it in torch.tensor()")
        with torch.inference_mode(False):
            tensor = tensor.detach().to(self.dtype if self._has_set_dtype else tensor.dtype)
            state = tensor.to(self.device if tensor.is_cpu else tensor.device, copy=True)
            self.register_buffer(name, state, persistent=False)
            self._buffers.states.add(name)
            self.add_state(name, state, dist_reduce_fx, persistent or self._persistent.get(name, False))
            if state.is_meta:  # The state starts from this value when the metric leaves the meta device.
                self._defaults[name] = tensor.clone()

    @property
    def num_updates(self) -> int:
        """The number of updates since the last reset."""
        return self.update_count

    def reset(self) -> None:
        """Return every state to its first value. An override need not call `super()`."""
        with torch.inference_mode(False):
            super().reset()

    @torch.jit.unused
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Update once and return this rank's running value, or with `cumulative=False` the batch's own."""
        # The members of a compute group hold the same tensors, and a call of the collection updates each member.
        before = self.metric_state
        self._take_copies(before)
        if not self.cumulative or self._is_synced:
            attributes = dict(vars(self))
            try:
                return super().forward(*args, **kwargs)
            except Exception:
                # torchmetrics resets the metric to measure the batch alone, so a bad batch would lose the earlier ones.
                vars(self).update(attributes)
                self._take_copies(before)
                raise
        self.update(*args, **kwargs)
        self._to_sync = self.dist_sync_on_step
        try:
            self._forward_cache = self.compute()
        finally:
            self._to_sync = self.sync_on_compute
            self._computed = None
        return self._forward_cache

    def set_dtype(self, dst_type: str | torch.dtype) -> torchmetrics.Metric:
        """Cast every state, and those that a later `reset` registers. This package's own metrics keep their dtypes."""
        self._has_set_dtype = self._can_be_cast
        return super().set_dtype(dst_type) if self._can_be_cast else self

    def merge_state(self, incoming_state: dict[str, Any] | torchmetrics.Metric) -> None:
        super().merge_state(incoming_state)
        self._computed = None

    def __float__(self) -> builtins.float:
        value = self.compute()
        if isinstance(value, dict):
            raise TypeError(f"{self.name} computes {len(value)} values, not one: use float(metric.compute()[key])")
        return float(value)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        for name in self._buffers:
            if name in self._buffers.states:
                yield f"{prefix}.{name}" if prefix else name, getattr(self, name)
        yield from super().named_buffers(prefix, recurse, remove_duplicate)

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot `val`, a result of `compute()` or a list of them, or else the present value. Needs matplotlib."""
        return self._plot(val, ax)

    def _own_reductions(self) -> dict[str, Callable[[Tensor], Tensor]]:
        """By state, the functions with which this package's metrics merge over ranks. A pickle doesn't name them."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        """Its tables become plain dicts, so that a pickle names nothing private."""
        return super().__getstate__() | {
            "_buffers": {name: self._buffers[name] for name in self._buffers},
            "_defaults": dict(self._defaults.items()),
            "_reductions": self._reductions | dict.fromkeys(self._own_reductions()),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._buffers = _Buffers(self._buffers, set(self._buffers).intersection(self._defaults))
        self._defaults = _Defaults(self._defaults)
        self._reductions.update(self._own_reductions())
        # Spawned ranks get their tensors in shared memory, and Lightning copies only the buffers that it can list.
        self._take_copies(self.metric_state)
        _LIVE[next(_SERIALS)] = self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # torchmetrics would keep the dict's own tensors, on the checkpoint's device, and the value that it had cached.
        loaded = {name: state_dict.pop(prefix + name) for name in self._defaults if prefix + name in state_dict}
        self._take_copies(loaded, Tensor.clone if self.device.type == "meta" else self._moved)
        self._computed = None
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _take_copies(self, states: dict[str, Any], copy: Callable[[Tensor], Tensor] = Tensor.clone) -> None:
        with torch.inference_mode(False):
            for name, state in states.items():
                setattr(self, name, copy(state.detach()) if isinstance(state, Tensor) else list(state))

    def _wrap_update(self, update: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(update)
        def on_writable_states(*args: Any, **kwargs: Any) -> None:
            # A state that was last assigned during validation can't be changed in place during training.
            if not torch.compiler.is_compiling() and not torch.is_inference_mode_enabled():
                for name in self._buffers.states:
                    if getattr(self, name).is_inference():
                        setattr(self, name, getattr(self, name).clone())
            update(*args, **kwargs)

        return super()._wrap_update(on_writable_states)

    def _sync_dist(self, dist_sync_fn: Callable[..., Any] = gather_all_tensors, process_group: Any = None) -> None:
        if unreduced := sorted(name for name in self._buffers.states if self._reductions[name] is None):
            raise RuntimeError(
                f"{self.name} can't sync {', '.join(map(repr, unreduced))} over ranks: pass dist_reduce_fx (such as "
                "'sum') to register_state, or sync_on_compute=False to keep each rank's own value"
            )
        # `gather` is given no names, so each "cat" state becomes a view of its own, which it knows by identity.
        names = [name for name in self._buffers.states if self._reductions[name] is dim_zero_cat]
        joined = {name: getattr(self, name)[...] for name in names}
        self._buffers.update(joined)

        def gather(state: Tensor, group: Any) -> Any:
            over_ranks = functools.partial(dist_sync_fn, group=group)
            # torchmetrics stacks the tensors that it gathers, and concatenates only those that come in a list.
            return [_gather_rows(state, over_ranks)] if id(state) in map(id, joined.values()) else over_ranks(state)

        super()._sync_dist(gather, process_group)

    def _apply(self, fn: Callable[..., Any], exclude_state: Sequence[str] = "") -> nn.Module:
        """Follow a parent's device, but never its dtype."""
        if self._dtype_convert:
            return super()._apply(fn)
        nn.Module._apply(self, fn)
        device = fn(torch.empty(0, device=self.device)).device
        if device == self.device:
            return self
        self._device = device
        self._computed = None
        for name, default in self._defaults.items():
            state = getattr(self, name)
            if isinstance(default, Tensor):
                # Defaults stay real, so that a metric can pass through the meta device with its model.
                self._defaults[name] = default if device.type == "meta" else self._moved(default)
                setattr(self, name, self._moved(default if state.is_meta else state))
            else:
                setattr(self, name, [self._moved(item) for item in state])
        return self

    def _moved(self, state: Tensor) -> Tensor:
        """A copy of `state` on this metric's device."""
        if state.is_meta:
            return torch.zeros_like(state, device=self.device)
        if self.device.type == "mps" and state.dtype == torch.float64:  # MPS has no float64.
            return state.to("cpu", copy=True)
        return state.to(self.device, copy=True)


def get_all_metrics() -> Iterator[tuple[str, Any]]:
    """List every `Metric` that is alive, so that you can log or reset them all in one place.

    Yields:
        `(name, metric)`, oldest first. Metrics that share a name are `name.0`, `name.1` and so on.

    Example:
        >>> from lit_layerstats import TensorStats, get_all_metrics
        >>> rewards = TensorStats("rewards")
        >>> dict(get_all_metrics())["rewards"] is rewards
        True
    """
    # A metric refers to itself, so a dropped one lingers until a collection, which ranks run at different times.
    gc.collect()
    metrics = list(_LIVE.values())
    total = Counter(metric.name for metric in metrics)
    seen: Counter[str] = Counter()
    for metric in metrics:
        suffix = "" if total[metric.name] == 1 else f".{seen[metric.name]}"
        yield metric.name + suffix, metric
        seen[metric.name] += 1


def as_tensors(values: dict[str, float], device: torch.device) -> dict[str, Tensor]:
    """In float64 where `device` has it. A metric's results must be on its device, or NCCL would refuse to sync them."""
    dtype = torch.float32 if device.type == "mps" else torch.float64
    numbers = upload(list(values.values()), torch.device("cpu") if device.type == "meta" else device, dtype)
    return dict(zip(values, numbers.unbind(), strict=True))


def state_device(metric: Metric, data: torch.device) -> torch.device:
    """A metric on an accelerator keeps its state there, where ranks sync it. Any other follows its data."""
    return data if metric.device.type in ("cpu", "meta") else metric.device


def _gather_rows(state: Tensor, gather: Callable[[Tensor], list[Tensor]]) -> list[Tensor]:
    """Every rank's "cat" state. An empty one first takes the others' dtype and row shape, or the gather would crash."""
    state = torch.atleast_1d(state)
    form = torch.tensor([len(state), _DTYPES.index(state.dtype), *state.shape[1:]], device=state.device)
    _, dtype, *row_shape = max(found.tolist() for found in gather(form))
    return gather(state if len(state) else state.new_empty(0, *row_shape, dtype=_DTYPES[dtype]))


def _after_base_reset(reset: Callable[["Metric"], None]) -> Callable[["Metric"], None]:
    @functools.wraps(reset)
    def wrapped(self: "Metric") -> None:
        Metric.reset(self)
        persistent = dict(self._persistent)
        with torch.inference_mode(False):
            reset(self)
        self._persistent.update(persistent)

    return wrapped
