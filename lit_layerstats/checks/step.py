"""A sampled step as the checks read it: by key, by collector, and by *part*.

A part is a hidden layer, a module with a scope of its own, or an outer scope such as the embedding.
"""

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from lit_layerstats._scopes import MODULE
from lit_layerstats.layout import Layout, words
from lit_layerstats.stats.activations import Act
from lit_layerstats.stats.base import Merged
from lit_layerstats.stats.parameters import Update
from lit_layerstats.stats.snapshot import (
    Flags,
    Floats,
    Key,
    Position,
    Snapshot,
    StepInfo,
    StepScalars,
    flatten,
    parse_key,
    rows_by_name,
    value_of,
)

_Result = TypeVar("_Result")
_Result_co = TypeVar("_Result_co", covariant=True)

# So many of a fit's first steps are sampled and diagnostic.
FIRST_STEPS = 10
# A run's start is the median of its first losses, and its level the median of the last ones.
_FIRST_LOSSES = 5
LAST_LOSSES = 15
# In nats or rewards.
_UNIT = 0.5
_DEPTHS = {"other": -2, "embedding": -1, "attention": 1, "final_norm": 1, "head": 2}
_ENDS = words.EMBEDDING | words.HEAD | {"cls"}
_MOST_LISTED = 4
_SCALARS = ("loss", "lr")


class Collects(Protocol[_Result_co]):
    def result(self, merged: Merged) -> _Result_co | None: ...


@dataclass(frozen=True)
class RunContext:
    """What is the same for all of a run's steps."""

    first_step: int = 0
    prefix: str = ""
    words: Mapping[str, str] = field(default_factory=dict)
    """How the user's loop writes each fix that a finding may advise."""
    world_size: int = 1
    resumed_at: int | None = None
    """The first step of this fit, if that isn't the run's first."""


class SampledStep(Mapping[str, float]):
    """Every key of a sampled step, with single tensors and all statistics. It is the same on every rank.

    A key that wasn't measured is absent. Keys are listed without the monitor's `prefix`, and found with it too. `step`,
    `loss` and `lr` are attributes, of which the last two may be looked up like keys, and `read` gives a collector's
    result. The rest is for rules over all layers at once: arrays that have an entry for each tensor, or for each part.
    """

    def __init__(
        self, snapshot: Snapshot, info: StepInfo, parts: "Parts", progress: "Progress", context: RunContext
    ) -> None:
        self._snapshot = snapshot
        self._prefix = context.prefix
        self._by_tensor: dict[tuple[str, str], Floats] = {}
        self.lookups: dict[str, bool] = {}
        """The keys that the present check has asked for, and whether each was there."""
        self.is_logged = snapshot.is_logged
        self.first_step = context.first_step
        self.words = context.words
        self.world_size = context.world_size
        self.resumed_at = context.resumed_at
        self.info = info
        self.optimizer = info.optimizer
        self.layout = info.layout
        self.tensors = info.layout.tensors
        self.parts = parts
        self.names = parts.names
        self.progress = progress
        self.scalars = snapshot.scalars
        self.has_raised = snapshot.has_raised
        self.sources = {**snapshot.sources, **snapshot.unlogged}
        """Those that only the checks have asked for are here too, though they have no keys."""

    @property
    def step(self) -> int:
        return self._snapshot.step

    @property
    def loss(self) -> float | None:
        """The mean over micro-batches and ranks; None if the step had none."""
        if self.scalars is None:
            return None
        loss = float(self.scalars.loss[-1])
        return None if math.isnan(loss) and not self.scalars.is_nonfinite[-1] else loss

    @property
    def lr(self) -> float | None:
        """The largest learning rate; None if it isn't known."""
        lr = math.nan if self.scalars is None else float(self.scalars.lr[-1])
        return None if math.isnan(lr) else lr

    def __getitem__(self, key: str) -> float:
        value = self._value(key)
        if value is None:
            raise KeyError(f"{key} wasn't measured at step {self.step}: read it with step.get, or check its spelling")
        return value

    def __contains__(self, key: object) -> bool:
        return self._value(key) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._flat)

    def __len__(self) -> int:
        return len(self._flat)

    def __repr__(self) -> str:
        return f"<step {self.step}: {len(self)} keys of {', '.join(self._snapshot.sources)}>"

    def parse(self, key: str) -> Key | None:
        """A key's scope, source and statistic, whether or not that scope has a value in this step."""
        sources = self._snapshot.sources
        taken = self.layout.scope_names
        return parse_key(sources, key, taken) or parse_key(sources, key.removeprefix(self._prefix), taken)

    def _value(self, key: object) -> float | None:
        if not isinstance(key, str):
            return None
        if key in _SCALARS:
            return self.loss if key == "loss" else self.lr
        value = self._statistic_at(key)
        self.lookups[key] = value is not None
        return value

    def _statistic_at(self, key: str) -> float | None:
        if "_flat" in vars(self) and key in self._flat:
            return self._flat[key]
        parsed = self.parse(key)
        return None if parsed is None else value_of(self._snapshot.sources, parsed)

    @cached_property
    def _flat(self) -> dict[str, float]:
        """Only for a check that goes through all keys, of which a large model has hundreds of thousands."""
        return flatten(self._snapshot.sources, detail="tensor", taken=self.layout.scope_names)

    def find(self, collector: type[Collects[_Result]]) -> _Result | None:
        """A collector's result, or None if it has none in this step."""
        result: _Result | None = self._snapshot.results.get(collector)
        return result

    def read(self, collector: type[Collects[_Result]]) -> _Result:
        """A collector's result. By default a check is shown only the steps in which all of its collectors have one."""
        result = self.find(collector)
        if result is None:
            raise KeyError(f"{collector.__name__} has no result at step {self.step}: is it in the check's collectors?")
        return result

    @property
    def position(self) -> Position:
        """The step's epoch and batch, where the loop shows them."""
        return self.scalars.position(self.step) if self.scalars else (None, None)

    @property
    def age(self) -> int:
        """How many steps the run has taken before this one."""
        return self.step - self.first_step

    def statistic(self, source: str, statistic: str, scope: str) -> float:
        """A number as the history has it, which for a hidden layer leaves out the biases; NaN where it has none."""
        stats = self.sources.get(source)
        if stats is None or statistic not in stats.values:
            return math.nan
        row = rows_by_name(stats.scopes).get(scope)
        if row is None or not stats.values["size"][row]:
            return math.nan
        return float(stats.values[statistic][row])

    def by_tensor(self, source: str, statistic: str) -> Floats:
        """0 where a tensor wasn't measured, or has no finite element."""
        if (source, statistic) not in self._by_tensor:
            count = len(self.tensors)
            values = self.sources[source].values if source in self.sources else {}
            if statistic in values:
                found = finite(values[statistic][-count:]) * (values["size"][-count:] > 0)
            else:
                found = np.zeros(count)
            self._by_tensor[source, statistic] = found
        return self._by_tensor[source, statistic]

    @property
    def weights_before(self) -> Mapping[str, Floats] | None:
        """The statistics of each trainable tensor before the step, where `update` is read."""
        return self.find(Update)

    @cached_property
    def has_nonfinite_gradient(self) -> bool:
        """So have the steps that a loss scaler skips."""
        return bool(self.by_tensor("grad", "nonfinite_frac").any())

    @cached_property
    def gradient_norms(self) -> Floats:
        """Each part's, of what an optimizer steps on: any other gradient piles up from step to step."""
        return np.sqrt(self.parts.total(self.by_tensor("grad", "norm_l2") ** 2 * self.info.stepped))

    def outputs(self, statistic: str) -> Floats:
        """A statistic of each part's output; NaN where that wasn't seen."""
        if "act" not in self.sources:
            return np.full(len(self.names), np.nan)
        values = self.sources["act"].values
        rows = self.parts.output_rows
        scopes = np.maximum(rows, 0) - len(self.layout.outputs)  # Each output's own scope is among the last.
        return np.where((rows >= 0) & (values["size"][scopes] > 0), values[statistic][scopes], np.nan)

    def entry(self, statistic: str, default: float = 0.0) -> float:
        """A statistic of the first hidden layer's input."""
        forward = self.find(Act)
        return default if forward is None else forward.entry.get(statistic, default)

    @cached_property
    def entry_rms(self) -> float:
        """0 where that input wasn't seen, or has no finite element."""
        return float(finite(np.array([self.entry("rms")]))[0])

    @cached_property
    def order(self) -> NDArray[np.intp]:
        """The parts from input to output: hidden layers that were seen as they ran, the others as they are defined."""
        order = np.arange(len(self.names))
        rows = self.parts.output_rows
        if (forward := self.find(Act)) is not None:
            seen = order[rows >= 0][forward.order[rows[rows >= 0]] > 0]
            order[seen] = seen[np.argsort(forward.order[rows[seen]])]
        return order

    @cached_property
    def places(self) -> dict[str, int]:
        """Each part's place in `order`, by name."""
        return {self.names[part]: place for place, part in enumerate(self.order.tolist())}

    def in_order(self, flags: Flags) -> list[int]:
        """The flagged parts, from input to output. `other` has no place there, so it counts only when alone."""
        found: list[int] = self.order[flags[self.order]].tolist()
        return [part for part in found if self.names[part] != "other"] or found


@dataclass(frozen=True)
class RunEnd:
    """What is known when a run is over."""

    last: SampledStep
    scalars: StepScalars | None
    """Of the steps after the last sample."""
    step: int
    is_complete: bool
    """False after an exception, and after a finding of a check in `skips_after`."""
    late: Mapping[type, Any] = field(default_factory=dict)
    """By collector, what it has read since its last step. Ranks have no merge left, so on several it is empty."""


class Parts:
    """How a model's tensors fall into parts. It doesn't change from step to step."""

    def __init__(self, layout: Layout) -> None:
        tensors = layout.tensors
        owners = _owners(layout)
        first = dict(zip(reversed(owners), reversed(tensors), strict=True))
        stacks = list(dict.fromkeys(tensor.stack for tensor in tensors))
        modules = {output.scope: place for place, output in enumerate(layout.outputs) if output.is_module}

        def place(name: str) -> tuple[int, int, int]:
            tensor = first[name]
            depth = _DEPTHS.get(tensor.parent, 0) if name not in modules or tensor.parent != "other" else 0
            return depth, stacks.index(tensor.stack), modules.get(name, tensor.layer or 0)

        self.layout = layout
        self.names = sorted(first, key=place)
        self.stacks = [first[name].stack for name in self.names]
        self.is_hidden = np.array([stack is not None for stack in self.stacks], bool)
        output_rows = {output.scope: row for row, output in enumerate(layout.outputs)}
        self.output_rows = np.array([output_rows.get(name, -1) for name in self.names], np.intp)

        # These have an entry for each tensor.
        index = {name: part for part, name in enumerate(self.names)}
        self.of_tensor = np.array([index[owner] for owner in owners], np.intp)
        self.sizes = np.array([tensor.size for tensor in tensors], np.float64)
        self.is_matrix = np.array([sum(n > 1 for n in t.shape or ()) > 1 and not t.is_bias for t in tensors], bool)
        self.is_router = np.array([tensor.component == "router" for tensor in tensors], bool)
        self.has_norms = any(tensor.component == "norm" for tensor in tensors)

    @cached_property
    def natural_rms(self) -> Floats:
        """For each part, the rms at which its matrices would keep the scale of their inputs."""
        inputs = np.array([tensor.size / max(1, (tensor.shape or (1,))[0]) for tensor in self.layout.tensors])
        return np.sqrt(self.total(self.is_matrix) / np.maximum(self.total(inputs * self.is_matrix), 1))

    @cached_property
    def kinds(self) -> dict[str, Flags]:
        """The tensors of some kinds that lie outside the hidden layers' matrices."""
        tensors = self.layout.tensors
        is_vector = np.array([not (t.is_bias or t.path.endswith("bias")) for t in tensors], bool) & ~self.is_matrix
        return {
            "norms' gains": is_vector & [t.component == "norm" or t.parent == "final_norm" for t in tensors],
            "embeddings": self.is_matrix & [t.parent == "embedding" for t in tensors],
            "head's weights": self.is_matrix & [t.parent == "head" for t in tensors],
        }

    @cached_property
    def lone_gains(self) -> list[int]:
        """The rows of the gains of norms that have one feature."""
        return [
            row
            for row, (gain, bias) in enumerate(pairwise(self.layout.tensors))
            if gain.shape == bias.shape == (1,) and bias.path == f"{gain.path.removesuffix('weight')}bias"
        ]

    def rows_with_units(self, count: int) -> list[int]:
        """The likeliest matrices to make this many logits: a head's, else any later one, else an embedding."""
        tensors = self.layout.tensors
        rows = [row for row in np.flatnonzero(self.is_matrix).tolist() if count in (tensors[row].shape or ())[:2]]
        ends = [row for row in rows if tensors[row].parent == "head" or tensors[row].aliases]
        return ends or [row for row in rows if tensors[row].parent != "embedding"] or rows

    def total(self, values: Floats | Flags) -> Floats:
        """Each part's sum of a value that each tensor has."""
        return np.bincount(self.of_tensor, values, len(self.names)).astype(np.float64, copy=False)

    def mean(self, values: Floats, chosen: Flags) -> Floats:
        """Each part's mean over the elements of its `chosen` tensors; 0 where it has none."""
        sizes = self.sizes * chosen
        return self.total(values * sizes) / np.maximum(self.total(sizes), 1)

    def name_of(self, row: int) -> str:
        """The name of a tensor's part."""
        return self.names[int(self.of_tensor[row])]

    def path(self, part: int, weights: Floats | Flags) -> str:
        """Of the part's tensor that has the greatest of `weights`."""
        return self.layout.tensors[int(np.where(self.of_tensor == part, weights, -1.0).argmax())].path

    def module(self, part: int) -> str:
        """The part's own path, or for an outer scope that of its largest tensor."""
        row = int(self.output_rows[part])
        return self.layout.outputs[row].path if row >= 0 else self.path(part, self.sizes)

    def listing(self, parts: list[int]) -> str:
        names = [self.names[part] for part in parts]
        if len(names) <= _MOST_LISTED:
            return ", ".join(names)
        return f"{names[0]}, {names[1]}, ..., {names[-1]} ({len(names)} in all)"


class Level(NamedTuple):
    """Where the loss stood at one step."""

    step: int
    loss: float
    level: float
    """The median of the last losses."""
    best: float
    lr: float


@dataclass
class Progress:
    """How far the loss has come, which tells a fault from a run that has done its work. Checkpoints hold its fields.

    A number is NaN while there are too few losses for it.
    """

    first: list[float] = field(default_factory=list)
    window: list[float] = field(default_factory=list)
    level: float = math.nan
    best: float = math.nan
    """The lowest level so far. The next three are of the step that had it."""
    noise: float = math.nan
    best_step: float = math.nan
    best_lr: float = math.nan
    lowest: float | None = None
    """Of any single step."""

    def __post_init__(self) -> None:
        self.levels: list[Level] = []
        """Of the steps since the sample before that have a finite loss."""

    def follow(self, scalars: StepScalars | None) -> None:
        self.levels = []
        if scalars is None:
            return
        for step, loss, lr in zip(scalars.steps, scalars.loss.tolist(), scalars.lr.tolist(), strict=True):
            if not math.isfinite(loss):
                continue
            if len(self.first) < _FIRST_LOSSES:
                self.first.append(loss)
            self.lowest = loss if self.lowest is None else min(self.lowest, loss)
            self.window = [*self.window[1 - LAST_LOSSES :], loss]
            self.level = statistics.median(self.window)
            if len(self.window) == LAST_LOSSES and (self.level < self.best or not self.is_known):
                self.best = self.level
                self.noise = statistics.median(abs(each - self.level) for each in self.window)
                self.best_step = step
                self.best_lr = lr
            self.levels.append(Level(step, loss, self.level, self.best, lr))

    @property
    def start(self) -> float:
        return float(statistics.median(self.first)) if self.first else math.nan

    @property
    def is_known(self) -> bool:
        return not math.isnan(self.best)

    @property
    def gain(self) -> float:
        """From the start to the best level; 0 where noise could explain that."""
        start = self.start
        gain = start - self.best
        return gain if gain > max(0.1 * abs(start), 4 * self.noise) else 0.0

    @property
    def is_positive(self) -> bool:
        """Whether the loss has always been over 0, as an error or a cross-entropy is and a policy's objective isn't."""
        return self.lowest is not None and self.lowest > 0

    @property
    def unit(self) -> float:
        """The smallest change of the loss that is sure to mean something.

        Only a positive loss that has fallen has shown that its units are small. Any other may merely have begun near 0,
        as centred advantages and a distance from the first weights do.
        """
        return 0.0 if self.is_positive and self.gain else _UNIT

    @property
    def scale(self) -> float:
        """What the loss's size is measured against."""
        return max(abs(self.start), self.unit)

    @property
    def is_learning(self) -> bool:
        """Whether the loss has fallen, and is still near its best."""
        return self.level - self.best < 0.25 * self.gain and self.gain > 0

    @property
    def has_learnt(self) -> bool:
        """Whether the loss is under half of what it was at the start."""
        return self.level < self.start - abs(self.start) / 2


def finite(values: Floats) -> Floats:
    """`np.nan_to_num`, in a fifth of its time where there is nothing to replace."""
    return values if np.isfinite(values).all() else np.nan_to_num(values)


def _owners(layout: Layout) -> list[str]:
    """Each tensor's part. A module's scope takes the place of `other`, and of an end that is really a network."""
    owners = [tensor.parent for tensor in layout.tensors]
    for scope in sorted((s for s in layout.scopes if s.name.startswith(MODULE)), key=lambda s: -len(s.members)):
        tensors = [layout.tensors[row] for row in scope.members]
        if all(tensor.stack is None for tensor in tensors):
            matrices = [t for t in tensors if len(t.shape or ()) > 1 and not words.says(t.path, _ENDS)]
            if len(matrices) > 1 or all(tensor.parent == "other" for tensor in tensors):
                for row in scope.members:
                    owners[row] = scope.name
    return owners
