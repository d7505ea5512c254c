"""Keeps a few elements of the weights and the optimizer's state in a checkpoint, and compares them after a resume."""

import base64
import math
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lit_layerstats.capture.patches import Patch
from lit_layerstats.checks.elements import element_table, is_readable
from lit_layerstats.checks.step import FIRST_STEPS
from lit_layerstats.stats.base import Merge, Merged, Plan, Source
from lit_layerstats.stats.snapshot import Flags, Floats
from lit_layerstats.summary.deferred import MaybeDeferred, apply, resolve
from lit_layerstats.summary.table import upload
from lit_layerstats.tensors.model_view import ModelView
from lit_layerstats.tensors.shards import is_dtensor
from lit_layerstats.tensors.training import Training

_T = TypeVar("_T")

# The elements of each tensor that a checkpoint keeps: fewer in a model with very many tensors.
_ELEMENTS = 8
_FEWER_ELEMENTS = 4
_MANY_TENSORS = 2000
# An optimizer's state is loaded as a whole, so that of a few parameters stands for all.
_PARAMETERS_WITH_STATE = 12
# So many weights also have the elements that the run began with, which shows starting weights that are loaded again.
_WEIGHTS_WITH_START = 48

# The weights are remembered as they were after so many of the latest calls of `load_state_dict`.
_MOST_LOADS = 4

_START = "starting_elements"

# What a tensor may differ by, as a fraction of its largest element. A schedule-free optimizer computes the weights
# anew at each change of its mode, perhaps in bfloat16.
_ROUNDING = 1e-5
_ROUNDING_OF_MODES = 2**-6
# Two sets of elements with a cosine under this have nothing to do with each other.
_RELATED = 0.5


class _Entry(NamedTuple):
    """A tensor whose elements are kept, or are compared."""

    key: int
    """A checksum of its name and its shape on this rank."""
    row: int
    tensor: Tensor


@dataclass(frozen=True)
class _Settings:
    """What the host knows of the training that was saved, or of the one that goes on."""

    rank: int
    sharding: int
    """A checksum of how the model is spread over the ranks."""
    optimizers: list[str]
    """Each one's class and number of parameters."""
    filled: int
    """How many parameters have a state."""
    lr: float | None
    scheduled_lr: float | None
    """What a scheduler takes as 100%."""
    train_mode: bool | None
    """That of a schedule-free optimizer, which in eval mode has its average in the model."""


@dataclass(frozen=True)
class _Saved:
    step: int
    """The last that had ended."""
    settings: _Settings
    places: dict[int, int]
    """The row of `elements` for each key."""
    elements: NDArray[np.float32]


class _Start(NamedTuple):
    """Some weights' elements from before the run's first update."""

    keys: list[int]
    elements: MaybeDeferred


class _Load(NamedTuple):
    """The weights' elements just after a plain loop has loaded some, perhaps before it has loaded its watcher."""

    keys: list[int]
    elements: dict[int, MaybeDeferred]
    """For each width that a checkpoint may have."""


class _Comparison(NamedTuple):
    tensors: int
    """How many tensors the model had."""
    gaps: MaybeDeferred


@dataclass
class _Resume:
    """One resume on the rank that saved. It outlives a step and a plan."""

    saved: _Saved
    on_loading: _Comparison | None
    """The weights' comparison from before the user's hooks have run."""
    start: _Saved | None = None
    """With the elements that the run began with."""
    has_started: bool = False
    weights: _Comparison | None = None
    from_start: _Comparison | None = None
    states: MaybeDeferred | None = None
    settings: _Settings | None = None
    has_read_weights: bool = False


@dataclass
class _Fit:
    """What outlives a step and a plan."""

    resume: _Resume | None = None
    start: _Start | None = None
    is_start_due: bool = False
    has_stepped: bool = False
    loads: list[_Load] = field(default_factory=list)


@dataclass(frozen=True)
class Restored:
    """How a resumed run stood before its first update. Arrays have an entry for each tensor."""

    is_compared: Flags
    gaps: Floats
    """The largest difference of an element from what was saved; 0 where rounding explains it."""
    is_unrelated: Flags
    is_at_start: Flags
    """It has the values that the run began with. That is known of only some."""
    was_loaded: Flags
    """It had the saved values at first, whatever has become of it since."""
    has_other_mode: bool
    has_other_optimizer: bool
    has_lost_state: bool
    changed_states: float
    """The fraction of the optimizer's compared tensors that differ; NaN if none was compared."""
    counter_gap: float
    """By how much the optimizer's count of steps differs; NaN if it has none."""
    saved_lr: float
    has_same_schedule: bool
    kept_states: float
    """Of the optimizer's states that were saved, the fraction that is there and isn't all zeros."""


class SavedElements(Source):
    """Keeps a few elements of each weight and of the optimizer's state in a checkpoint, and compares them after a
    resume. The comparison is made just before the first update, when all hooks that load or swap weights have run.
    """

    name = "saved_elements"
    is_public = False

    def __init__(self, plan: Plan, view: ModelView) -> None:
        super().__init__(plan, view)
        self._fit: _Fit = plan.lasting.setdefault(self.name, _Fit())
        count = len(plan.layout.tensors)
        self._weights = self.declare(Merge.MAX, 2 * count)
        self._on_loading = self.declare(Merge.MAX, 2 * count)
        self._from_start = self.declare(Merge.MAX, 2 * count)
        # The fractions of the states that differ and that are empty, and the gap of the counter.
        self._states = self.declare(Merge.MAX, 3)
        self._settings = self.declare(Merge.MAX, 6)

    def before_checkpoint(self, training: Training, kept: dict[str, Any], step: int) -> None:
        entries = [*_weights(training), *_states(training), *_counter(training)]
        kept.pop(self.name, None)
        if not entries:
            return
        width = _ELEMENTS if len(entries) <= _MANY_TENSORS else _FEWER_ELEMENTS
        table = element_table([entry.tensor for entry in entries], width, self.plan.device)
        packed = _packed([entry.key for entry in entries], table)
        kept[self.name] = asdict(_settings_of(training)) | packed | {"step": step}
        if self._fit.start is not None:
            kept[_START] = _packed(*self._fit.start)

    def see_loaded_model(self, training: Training, kept: dict[str, Any]) -> None:
        saved = _unpacked(kept.get(self.name), training)
        if saved is not None:
            self._fit.resume = _Resume(saved, self._compare_weights(saved, training))

    def start_run(self, training: Training, kept: dict[str, Any], *, is_resumed: bool) -> None:
        loaded = self._fit.resume
        self._fit.resume = None
        self._fit.start = None
        self._fit.is_start_due = not is_resumed
        self._fit.has_stepped = False
        saved = _unpacked(kept.get(self.name), training) if is_resumed else None
        if saved is None:
            return
        on_loading = loaded.on_loading if loaded is not None and not loaded.has_started else None
        if on_loading is None:
            on_loading = self._compare_weights(saved, training)
        start = _unpacked(kept[self.name] | kept[_START], training) if _START in kept else None
        self._fit.resume = _Resume(saved, on_loading, start, has_started=True)

    def start_batch(self) -> None:
        """A plain loop loads its checkpoint within its first step, and may then swap an average of the weights out."""
        if not self._fit.has_stepped and self.step.loop.loader is None:
            self.step.taps.attachments.add(Patch(nn.Module, "load_state_dict", self._around_loading))

    def _around_loading(self, load: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        result = load(module, *args, **kwargs)
        taps = self.step.taps
        if taps.attachments.is_training_thread():
            taps.observe(self, lambda: self._keep_load(module))
        return result

    def _keep_load(self, module: nn.Module) -> None:
        training = self.step.training
        if self._fit.has_stepped or set(map(id, training.view.parameters)).isdisjoint(map(id, module.parameters())):
            return
        if entries := _weights(training):
            tensors = [entry.tensor for entry in entries]
            tables = {width: element_table(tensors, width, self.plan.device) for width in (_ELEMENTS, _FEWER_ELEMENTS)}
            self._fit.loads = [*self._fit.loads, _Load([entry.key for entry in entries], tables)][-_MOST_LOADS:]

    def _resume(self) -> _Resume | None:
        """None once the first steps are over, and for a state that is older than the checkpoint that held it."""
        resume = self._fit.resume
        if resume is None or not resume.has_started:
            return None
        most_steps = FIRST_STEPS if resume.has_read_weights else 2
        if not 0 <= self.step.number - resume.saved.step <= most_steps:
            self._fit.resume = None
            return None
        return resume

    def before_changes(self, rows: Sequence[int]) -> None:
        resume = self._resume()
        training = self.step.training
        loads = self._fit.loads
        self._fit.loads = []
        self._fit.has_stepped = True
        if self._fit.is_start_due:
            self._fit.is_start_due = False
            self._keep_start(training)
        if resume is None or not training.is_first_step:
            return
        if not resume.has_read_weights:
            resume.has_read_weights = True
            resume.weights = self._compare_weights(resume.saved, training)
            for load in loads:
                resume.on_loading = _closer(resume.on_loading, self._compare_weights(resume.saved, training, load))
            resume.from_start = self._compare_weights(resume.start, training) if resume.start else None
        if resume.settings is None and training.optimizers:  # `watch` may find its optimizer only as that steps.
            resume.settings = _settings_of(training)
            resume.states = self._compare_states(resume.saved, resume.settings, training)

    def before_step(self, groups: Mapping[int, Mapping[str, Any]]) -> None:
        self.before_changes(list(groups))

    def _keep_start(self, training: Training) -> None:
        trained = [entry for entry in _weights(training) if training.view.parameters[entry.row].requires_grad]
        chosen = _spread(trained, _WEIGHTS_WITH_START)
        if chosen:
            table = element_table([entry.tensor for entry in chosen], _ELEMENTS, self.plan.device)
            self._fit.start = _Start([entry.key for entry in chosen], table)

    def _compare_weights(self, saved: _Saved, training: Training, load: _Load | None = None) -> _Comparison | None:
        """The weights as they are, or else as they were after `load`."""
        if saved.settings.sharding != _sharding_of(training):
            return None
        places = {} if load is None else {key: place for place, key in enumerate(load.keys)}
        entries = [entry for entry in _weights(training) if entry.key in saved.places]
        if not entries or (load is not None and any(entry.key not in places for entry in entries)):
            return None
        then, now = self._then_and_now(saved, entries)
        if load is not None:
            chosen = upload([places[entry.key] for entry in entries], self.plan.device)
            now = apply(lambda table: table[chosen], load.elements[then.shape[1]])
        rows = upload([entry.row for entry in entries], self.plan.device)
        count = len(self.plan.layout.tensors)
        rounding = _ROUNDING if saved.settings.train_mode is None else _ROUNDING_OF_MODES
        compare = partial(_weight_gaps, rows, count, rounding)
        return _Comparison(count, apply(compare, then, now))

    def _compare_states(self, saved: _Saved, settings: _Settings, training: Training) -> MaybeDeferred | None:
        if (settings.sharding, settings.optimizers) != (saved.settings.sharding, saved.settings.optimizers):
            return None
        states = [entry for entry in _states(training) if entry.key in saved.places]
        counter = [entry for entry in _counter(training) if entry.key in saved.places]
        if not states and not counter:
            return None
        return apply(partial(_state_gaps, len(states)), *self._then_and_now(saved, states + counter))

    def _then_and_now(self, saved: _Saved, entries: list[_Entry]) -> tuple[Tensor, MaybeDeferred]:
        device = self.plan.device
        then = upload(saved.elements[[saved.places[entry.key] for entry in entries]], device, torch.float32)
        return then, element_table([entry.tensor for entry in entries], then.shape[1], device)

    def end_step(self) -> None:
        resume = self._resume()
        if resume is None or not resume.has_read_weights:
            return
        comparisons = {
            self._weights: resume.weights,
            self._on_loading: resume.on_loading,
            self._from_start: resume.from_start,
        }
        for channel, comparison in comparisons.items():
            if comparison is not None and comparison.tensors == len(self.plan.layout.tensors):
                channel.value = comparison.gaps
        self._states.value = resume.states
        then = resume.saved.settings
        now = resume.settings or then
        is_same_optimizer = now.optimizers == then.optimizers
        signs = [
            now.train_mode != then.train_mode,
            not is_same_optimizer and len(now.optimizers) == len(then.optimizers),
            is_same_optimizer and now.sharding == then.sharding and now.filled <= then.filled / 2 and then.filled > 0,
            -1.0 if then.lr is None else then.lr,
            now.scheduled_lr is not None and now.scheduled_lr == then.scheduled_lr,
            1 - now.filled / max(1, then.filled),
        ]
        self._settings.value = np.array(signs, np.float64)

    def result(self, merged: Merged) -> Restored | None:
        has_other_mode, has_other_optimizer, is_emptied, saved_lr, has_same_schedule, lost = merged[self._settings]
        if has_other_mode < 0:
            return None
        gaps, is_unrelated = merged[self._weights].reshape(2, -1)
        changed, zeroed, counter_gap = np.where(merged[self._states] < 0, math.nan, merged[self._states])
        return Restored(
            is_compared=gaps >= 0,
            gaps=np.maximum(gaps, 0),
            is_unrelated=is_unrelated > 0,
            is_at_start=merged[self._from_start].reshape(2, -1)[0] == 0,
            was_loaded=merged[self._on_loading].reshape(2, -1)[0] == 0,
            has_other_mode=bool(has_other_mode),
            has_other_optimizer=bool(has_other_optimizer),
            has_lost_state=bool(is_emptied or zeroed > 0.5),
            kept_states=float(1 - (lost if is_emptied else zeroed)),
            changed_states=float(changed),
            counter_gap=float(counter_gap),
            saved_lr=float(saved_lr) if saved_lr >= 0 else math.nan,
            has_same_schedule=bool(has_same_schedule),
        )


def _closer(first: _Comparison | None, second: _Comparison | None) -> _Comparison | None:
    """Each tensor's smaller gap."""
    if first is None or second is None or first.tensors != second.tensors:
        return second or first
    return _Comparison(first.tensors, apply(torch.minimum, first.gaps, second.gaps))


def _key(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())


def _spread(items: list[_T], most: int) -> list[_T]:
    return items[:: math.ceil(len(items) / most) or 1]


def _packed(keys: list[int], elements: MaybeDeferred) -> dict[str, str]:
    table = resolve(elements).cpu().numpy()
    return {"keys": _as_text(np.array(keys, "<u4")), "elements": _as_text(table.astype("<f4"))}


def _as_text(array: NDArray[Any]) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _unpacked(stored: Any, training: Training) -> _Saved | None:
    """None on all ranks but the one that saved, and for a state that another release has laid out otherwise."""
    with suppress(KeyError, TypeError, ValueError):
        settings = _Settings(**{each.name: stored[each.name] for each in fields(_Settings)})
        keys = np.frombuffer(base64.b64decode(stored["keys"]), "<u4").tolist()
        elements = np.frombuffer(base64.b64decode(stored["elements"]), "<f4").reshape(len(keys), -1)
        if settings.rank == training.ranks.rank:
            return _Saved(int(stored["step"]), settings, {key: place for place, key in enumerate(keys)}, elements)
    return None


def _weights(training: Training) -> list[_Entry]:
    """Without the quantized ones, and the embeddings whose forward pass rescales the rows that it looks up."""
    view = training.view
    entries = []
    for row, part in enumerate(training.stepped_weights(range(len(view.parameters)))):
        path = view.layout.tensors[row].path
        owner = view.inventory.bare_modules.get(path.rpartition(".")[0])
        if part is not None and is_readable(part) and getattr(owner, "__dict__", {}).get("max_norm") is None:
            entries.append(_Entry(_key(path, tuple(part.shape)), row, part))
    return entries


def _states(training: Training) -> list[_Entry]:
    try:
        states = training.states()
    except ValueError:  # They are quantized in a way that can't be read.
        return []
    tensors = training.view.layout.tensors
    rows = sorted({row for parts in states.values() for row, part in enumerate(parts) if is_readable(part)})
    chosen = _spread(rows, _PARAMETERS_WITH_STATE)
    return [
        _Entry(_key(tensors[row].path, name, tuple(part.shape)), row, part)
        for name, parts in states.items()
        for row in chosen
        if (part := parts[row]) is not None and is_readable(part)
    ]


def _local_optimizers(training: Training) -> list[Any]:
    """A ZeroRedundancyOptimizer has this rank's state in an optimizer of its own."""
    return [getattr(optimizer, "optim", None) or optimizer for optimizer in training.optimizers]


def _counter(training: Training) -> list[_Entry]:
    """The count of steps of the first parameter that has one."""
    for optimizer in _local_optimizers(training):
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            count = optimizer.state.get(parameter, {}).get("step")
            if isinstance(count, int | float):
                count = torch.tensor(float(count), device="cpu")
            if type(count) is Tensor and count.numel() == 1 and not count.is_meta:
                return [_Entry(_key("step"), -1, count)]
    return []


def _sharding_of(training: Training) -> int:
    view = training.view
    cuts: list[object] = []
    if not view.is_plain or type(training) is not Training:
        parts = training.stepped_weights(range(len(view.parameters)))
        cuts += [None if part is None else tuple(part.shape) for part in parts]
        cuts += [(each.placements, each.device_mesh.shape) for each in list[Any](view.parameters) if is_dtensor(each)]
    return _key(training.ranks.world_size, cuts)


def _settings_of(training: Training) -> _Settings:
    groups = [group for optimizer in training.optimizers for group in optimizer.param_groups]
    modes = [group["train_mode"] for group in groups if "train_mode" in group]
    states = [state for optimizer in _local_optimizers(training) for state in optimizer.state.values()]
    return _Settings(
        rank=training.ranks.rank,
        sharding=_sharding_of(training),
        optimizers=[_described(optimizer) for optimizer in training.optimizers],
        filled=sum(isinstance(state, Mapping) and len(state) > 0 for state in states),
        lr=_largest(groups, "lr"),
        scheduled_lr=_largest(groups, "initial_lr"),
        train_mode=all(modes) if modes else None,
    )


def _described(optimizer: Any) -> str:
    return f"{type(optimizer).__name__} {sum(len(group['params']) for group in optimizer.param_groups)}"


def _largest(groups: Sequence[Mapping[str, Any]], name: str) -> float | None:
    """None unless the host has all of them."""
    values: list[Any] = [group.get(name) for group in groups]
    is_at_hand = all(isinstance(each, int | float) or getattr(each, "is_cpu", False) for each in values)
    return max(map(float, values)) if values and is_at_hand else None


def _gaps(then: Tensor, now: Tensor, rounding: float) -> Tensor:
    """Each row's largest difference, or 0 where rounding or a cast to 16 bits explains it."""
    casts = torch.stack([then, then.bfloat16().float(), then.half().float()])
    gaps = (casts - now).abs().amax(2)
    is_explained = gaps.amin(0) <= rounding * then.abs().amax(1)
    return gaps[0].masked_fill(is_explained, 0).double()


def _weight_gaps(rows: Tensor, count: int, rounding: float, then: Tensor, now: Tensor) -> Tensor:
    """For each of `count` tensors its gap, and then whether it is unrelated to what was saved."""
    then = then * ((now != 0) | (now == 0).all(1, keepdim=True))  # Pruning may have gone on since.
    gaps = _gaps(then, now, rounding)
    is_unrelated = (gaps > 0) & (torch.cosine_similarity(then.double(), now.double(), eps=1e-30) < _RELATED)
    found = torch.stack([gaps, is_unrelated.double()])
    return found.new_full((2, count), -torch.inf).index_copy(1, rows, found).flatten()


def _state_gaps(count: int, then: Tensor, now: Tensor) -> Tensor:
    """The first `count` rows are of states, and a further one is of the counter. What isn't known is -1."""
    differs = _gaps(then, now, _ROUNDING)[:count] > 0
    is_zeroed = differs & (now[:count] == 0).all(1)
    fractions = torch.stack([differs, is_zeroed]).double().mean(1).nan_to_num(-1)
    counter = (then[count:, 0] - now[count:, 0]).abs().double()
    return torch.cat([fractions, counter, fractions.new_full((1,), -1)])[:3]
