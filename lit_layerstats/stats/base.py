"""What every source is given, the channels that it writes into, what it gathers them with, and what it gives back."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial, reduce
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_layerstats._failures import WarnOnce
from lit_layerstats.layout import Layout, Scope
from lit_layerstats.stats.passes import ModuleTaps, Outcome, Pass
from lit_layerstats.stats.snapshot import Snapshot, SourceStats, StatSelection
from lit_layerstats.summary import WIDTH, Column, Locator, Pool, empty, merge
from lit_layerstats.summary.deferred import Deferred, MaybeDeferred, apply, concatenate, defer_move, resolve
from lit_layerstats.summary.table import first_filled, with_rows
from lit_layerstats.tensors.distributed import Ranks
from lit_layerstats.tensors.encodings import each_decoded
from lit_layerstats.tensors.model_view import ModelView
from lit_layerstats.tensors.training import Parts, Training

T = TypeVar("T")
Buffer = Tensor | NDArray[Any]


class Merge(Enum):
    SUMMARIES = "summaries"
    SUM = "sum"
    MAX = "max"


@dataclass(eq=False)
class Channel:
    """A buffer, and how it merges over ranks. It owns `value` until the step ends and the engine takes that.

    A channel of summaries holds a table of `rows` rows on the device, which the engine rolls up into `scopes`. Any
    other holds `rows` numbers: on the device, or in a NumPy array where the host knows them anyway.
    """

    merge: Merge
    rows: int
    scopes: tuple[Scope, ...] = ()
    has_histograms: bool = False
    """Whether its table has bucket counts on the steps that log histograms."""
    holds_parameters: bool = False
    """Whether each row must cover the whole of one of the layout's tensors, once the ranks have merged."""
    value: Buffer | Deferred | None = None

    def resolved(self) -> Buffer | None:
        return resolve(self.value) if isinstance(self.value, Deferred) else self.value

    def blank(self) -> NDArray[np.float64]:
        """The numbers of a rank that has none, for a sum or a maximum."""
        return np.full(self.rows, 0.0 if self.merge is Merge.SUM else -math.inf)

    def write(self, rows: Sequence[int], table: MaybeDeferred) -> None:
        """Replace some rows of the table. `rows` are in ascending order."""
        if len(rows) == self.rows:
            self.value = table
            return
        whole = self.value if isinstance(self.value, MaybeDeferred) else apply(partial(_empty_like, self.rows), table)
        self.value = apply(partial(with_rows, rows), whole, table)

    def erase(self, rows: Collection[int]) -> None:
        if rows and isinstance(table := self.value, MaybeDeferred):
            self.write(sorted(rows), apply(partial(_empty_like, len(rows)), table))

    def mark_unknown(self, rows: Collection[int]) -> None:
        if rows and isinstance(table := self.value, MaybeDeferred):
            self.write(sorted(rows), apply(partial(_unknown_like, len(rows)), table))


Merged = Mapping[Channel, Any]
"""A step's channels on the host: `SourceStats` for summaries, unless they are of nothing, and else an array."""


@dataclass(frozen=True)
class Request:
    """The user's arguments that bear on the sources."""

    sources: tuple[str, ...]
    stats: StatSelection
    collectors: tuple[type["Source"], ...]
    """Those that the checks name."""
    update_memory_mb: float | None
    attention_queries: int | None
    is_all: bool
    """Whether all sources were asked for, so that the lack of a router, say, is no surprise."""


@dataclass(frozen=True)
class Plan:
    """What stays the same for as long as the model does. All ranks have agreed on the layout."""

    layout: Layout
    ranks: Ranks
    device: torch.device
    """Where tables live."""
    request: Request
    warn_once: WarnOnce
    lasting: dict[str, Any] = field(default_factory=dict, compare=False)
    """Where a source keeps, under its name, what must outlive a change of the model."""
    locate_weights: Locator = field(default_factory=Locator, compare=False)
    """Shared by the sources that read the weights."""
    sources: tuple["Source", ...] = field(default=(), compare=False)
    """Empty in the sources' own copy, so that no cycle keeps their buffers alive."""


@dataclass(frozen=True)
class LoopInfo:
    """How the loop has been set up, as far as it shows that. A plain loop shows nothing."""

    loader: Any = None
    """What the training batches come from: a `DataLoader`, any other iterable, or a container of several."""
    micro_batches: int | None = None
    """How many the loop has been told to accumulate."""
    reuses_batches: bool = False
    """Whether it has been set to train on a batch several times."""
    reloads_loader: bool = False
    """Whether it makes its loader anew for an epoch."""
    leftover_micro_batches: int = 0
    """How many an epoch has beyond its last whole step, if the loop then clears gradients in the middle of a step."""
    ties: tuple[tuple[str, str], ...] = ()
    """Pairs of paths that had one parameter before the loop configured, wrapped or moved the model."""


@dataclass
class Step:
    """One sampled step on this rank. The engine fills in the sets of rows, which index the layout's tensors."""

    training: Training
    taps: ModuleTaps
    histograms: bool
    number: int
    stepped: set[int] = field(default_factory=set)
    """Owned by an optimizer that has stepped."""
    entered: set[int] = field(default_factory=set)
    """Their optimizer may have moved them before its step was announced, so `before_changes` came at its entry."""
    idle: set[int] = field(default_factory=set)
    """Trainable, and still waiting for their optimizer's step when this step ends."""
    resting: set[int] = field(default_factory=set)
    """Idle, and their optimizer hasn't stepped since the sample before either."""
    unowned: set[int] = field(default_factory=set)
    """Trainable, in no optimizer, and not changed by hand as far as torch can tell."""
    unread: set[int] = field(default_factory=set)
    """They have a gradient that can't be read for what it is, as when the ranks haven't reduced it."""
    loss: Tensor | float | None = None
    """What the user gave as the whole step's loss."""
    is_diagnostic: bool = False
    loop: LoopInfo = LoopInfo()
    """Known only on a diagnostic step."""


@dataclass(frozen=True)
class Reading:
    """The statistics that a source makes of its merged channels."""

    stats: Mapping[str, SourceStats] = field(default_factory=dict)
    """By the name that they have in keys."""
    unlogged: Mapping[str, SourceStats] = field(default_factory=dict)
    """Like `stats`, for what has no keys, and goes into the history only where a finding's chart shows it."""
    additions: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """Statistics for the source that this one adds to: by their names, the value of each scope that has one."""
    inexact: Collection[str] = ()
    """Other sources whose values of this step are good enough for the checks, and not for the user."""


_NOTHING = Reading()


class Source:
    """Reads one kind of value. It lives as long as its plan, and owns its channels and what it has read in one step.

    A source declares its channels in `__init__`, fills them by `end_step`, and turns them into statistics in
    `interpret` once they are merged and on the host. A check that names it among its collectors reads its `result`.
    The events are listed in the order in which they come.
    """

    name: str
    statistics: tuple[str, ...] = ()
    """The names of its statistics, beyond those of a summary."""
    is_public = True
    """Whether `sources=` may name it. The others serve the checks, or are asked for in another way."""
    adds_to: str | None = None
    """The source whose keys get this one's statistics, when `stats=` names them."""
    follows_data = False
    """Whether it reads what flows through the model, so that each rank and micro-batch has values of its own."""
    sees_first_step = False
    """Whether a plain loop's first step is followed for its sake, even if that step isn't sampled."""
    needs_diagnostic_step = True
    """Whether it is read only on diagnostic steps, where only the checks ask for it."""
    step: Step

    def __init__(self, plan: Plan, view: ModelView) -> None:
        self.is_for_checks = not self.is_asked_for(plan.request)
        """Whether only the checks have asked for it. It then logs nothing and warns of nothing."""
        self.plan = replace(plan, warn_once=WarnOnce(silent=True)) if self.is_for_checks else plan
        self.channels: list[Channel] = []
        self.failed = False
        self.fruitless = 0.0
        """How many of this run's steps it has read in vain, if it has never found anything."""
        self.clear()

    @classmethod
    def is_asked_for(cls, request: Request) -> bool:
        return cls.is_named_in(request.stats) if cls.adds_to else cls.name in request.sources

    @classmethod
    def is_wanted(cls, request: Request) -> bool:
        """A user who leaves out `act` wants nothing to look inside the forward pass."""
        may_look = "act" in request.sources or not cls.follows_data
        return cls.is_asked_for(request) or (may_look and cls in request.collectors)

    @property
    def waits_for_diagnostic_step(self) -> bool:
        return self.is_for_checks and self.needs_diagnostic_step

    @classmethod
    def is_named_in(cls, stats: StatSelection) -> bool:
        return isinstance(stats, tuple) and not set(stats).isdisjoint(cls.statistics)

    def declare(self, merge: Merge, rows: int, **options: Any) -> Channel:
        self.channels.append(Channel(merge, rows, **options))
        return self.channels[-1]

    def declare_parameters(self, *, has_histograms: bool = True, holds_parameters: bool = True) -> Channel:
        """A channel with a summary for each of the layout's tensors."""
        layout = self.plan.layout
        options = {"has_histograms": has_histograms, "holds_parameters": holds_parameters}
        return self.declare(Merge.SUMMARIES, len(layout.tensors), scopes=layout.scopes, **options)

    def weights_in_turns(self, training: Training, rows: Sequence[int]) -> Iterator[tuple[Sequence[int], Parts]]:
        """The tensors that optimizers change: first all that can be read where they lie, then each packed one alone."""
        decoders = training.decoders(training.view.packed, rows)
        plain = [row for row in rows if row not in decoders] if decoders else rows
        if plain:
            yield plain, training.stepped_weights(plain)
        for row, values in each_decoded(decoders, self.plan.layout, self.plan.warn_once):
            yield [row], [values]

    def see_loaded_model(self, training: Training, kept: dict[str, Any]) -> None:
        """Once a Trainer has loaded a checkpoint, and before any callback's `on_train_start` has changed the model."""

    def start_run(self, training: Training, kept: dict[str, Any], *, is_resumed: bool) -> None:
        """Before a run's first step, whether or not that is sampled. Checkpoints hold the plain values in `kept`."""

    def start_batch(self) -> None:
        """The time to tap modules through `step.taps`, which takes the taps off again."""

    def see_loaded_batch(self, batch: object) -> None:
        """A micro-batch as the loader gave it, before `see_batch`. A plain loop shows none."""

    def see_batch(self, batch: object) -> None:
        """`batch` is the loop's, or else the arguments of the model."""

    def see_extra_pass(self, outputs: Mapping[Any, Tensor]) -> None:
        """What an eager copy of a compiled call returns, by its place. Its graph still has its last saved tensors."""

    def see_compiled_call(self, outputs: Mapping[Any, Tensor]) -> None:
        """What the real call then returns, by the same places."""

    def before_changes(self, rows: Sequence[int]) -> None:
        """These tensors may be changed from now on, with no announcement."""

    def before_backward(self, loss: Tensor | None) -> None:
        """`loss` is None for a pass that the loop doesn't call its own."""

    def after_backward(self, loss: Tensor | None) -> None:
        """`loss` is what was differentiated, if the pass was one of this model's training."""

    def discard_passes(self) -> None:
        """No optimizer will use the gradients of the backward passes since the last step of one."""

    def read_gradients(self, rows: Sequence[int]) -> None:
        """The gradients of these tensors are complete and not yet clipped. A later call for a row wins."""

    def before_step(self, groups: Mapping[int, Mapping[str, Any]]) -> None:
        """An optimizer is about to change the tensors in these rows, each by the settings of its parameter group."""

    def end_step(self) -> None:
        pass

    def read_on_all_ranks(self, training: Training) -> None:
        """After a step that may be logged. Every rank gets here whatever has failed, so it may `read_whole_weights`."""

    def see_validation_batch(self, batch: object, loader: int, index: int) -> None:
        """Between two steps: one of the first batches of a validation's loader. `step` may not exist yet."""

    def end_validation_batch(self) -> None:
        """After each batch that `see_validation_batch` was shown, even one that raised."""

    def late_result(self) -> object:
        """At the end of a run in one process: what it has read since its last step, for `RunEnd.late`."""
        return None

    def before_checkpoint(self, training: Training, kept: dict[str, Any], step: int) -> str | None:
        """`step` is the last that has ended. It may be called on one rank alone, so it runs no collective.

        What it returns becomes a note under the source's name.
        """
        return None

    def clear(self) -> None:
        """Forget the step. This is called after a failure too."""

    def interpret(self, merged: Merged) -> Reading:
        """It may run many steps later, so it reads only the plan. By default it gives a first channel of summaries."""
        first = merged.get(self.channels[0]) if self.channels else None
        return Reading({self.name: first}) if isinstance(first, SourceStats) else _NOTHING

    def result(self, merged: Merged) -> Any:
        """What the checks get from `step.read` for this class; None for nothing. It too may run many steps later."""
        return None

    def explain(self, snapshot: Snapshot) -> None:
        """Warn of what is absent from a logged step, and why."""


class ByPass(Generic[T]):
    """Holds a value for each pass and *place*, such as a layer's index. `combine` merges two values of one place."""

    def __init__(self, combine: Callable[[T, T], T]) -> None:
        self._combine = combine
        self._values: dict[Pass, dict[int, T]] = {}

    def wants(self, place: int, forward: Pass) -> bool:
        """False where it is already certain that the value wouldn't count."""
        if forward is not Pass.WITHOUT_GRADIENTS:
            return forward.has_gradients
        return not any(
            place in values and other.group.outcome < forward.outcome for other, values in self._values.items()
        )

    def add(self, place: int, forward: Pass, value: T) -> None:
        group = forward.group
        if group not in self._values:
            self._merge_joined()
        self._put(self._values.setdefault(group, {}), place, value)

    def _put(self, values: dict[int, T], place: int, value: T) -> None:
        values[place] = self._combine(values[place], value) if place in values else value

    def _merge_joined(self) -> None:
        """Merge the values of passes into their groups', so that memory doesn't grow with the number of passes."""
        for forward in [each for each in self._values if each.joined is not None]:
            for place, value in self._values.pop(forward).items():
                self._put(self._values.setdefault(forward.group, {}), place, value)

    def by_outcome(self) -> dict[Outcome, dict[int, T]]:
        """The best outcome comes first."""
        found: dict[Outcome, dict[int, T]] = {}
        for forward, values in self._values.items():
            for place, value in values.items():
                self._put(found.setdefault(forward.group.outcome, {}), place, value)
        return dict(sorted(found.items()))

    def counted(self) -> dict[int, T]:
        """For each place, the value from the passes that count there."""
        found: dict[int, T] = {}
        for outcome, values in self.by_outcome().items():
            if outcome is not Outcome.EVALUATION or not found:
                found = values | found
        return found


class Accumulator:
    """Gathers one step's sums or maxima on the device. Each place has as many numbers as `sizes` says."""

    def __init__(self, merge: Merge, sizes: Sequence[int], device: torch.device) -> None:
        self._sizes = sizes
        self._device = device
        self._blank = 0.0 if merge is Merge.SUM else -math.inf
        self._by_pass = ByPass[MaybeDeferred](partial(apply, torch.add if merge is Merge.SUM else torch.maximum))

    def wants(self, place: int, forward: Pass) -> bool:
        return self._by_pass.wants(place, forward)

    def add(self, place: int, forward: Pass, values: Tensor, start: int = 0) -> None:
        """`values` go to the place's numbers from `start` on."""
        moved = defer_move(values.flatten(), self._device)
        self._by_pass.add(place, forward, apply(partial(self._padded, place, start), moved))

    def _padded(self, place: int, start: int, values: Tensor) -> Tensor:
        after = self._sizes[place] - start - len(values)
        values = values.double()
        return torch.nn.functional.pad(values, (start, after), value=self._blank) if start or after else values

    def result(self) -> MaybeDeferred | None:
        """All places' numbers in a row; None if nothing was added."""
        counted = self._by_pass.counted()
        if not counted:
            return None
        blank = torch.full((max(self._sizes),), self._blank, dtype=torch.float64, device=self._device)
        return concatenate([counted.get(place, blank[:size]) for place, size in enumerate(self._sizes)])


class Pools:
    """Gathers one step's table of summaries, in a `Pool` for each pass."""

    def __init__(self, rows: int, *, histograms: bool, device: torch.device) -> None:
        self._new_pool = partial(Pool, rows, histograms=histograms, device=device)
        self._open: dict[Pass, Pool] = {}
        self._tables = ByPass[MaybeDeferred](partial(apply, merge))
        """The tables of the pools that are closed, all at place 0."""
        self._rows = ByPass[None](lambda first, second: None)
        """Which rows each pass has filled."""

    def wants(self, row: int, forward: Pass) -> bool:
        return self._rows.wants(row, forward)

    def add(
        self, row: int, forward: Pass, tensor: Tensor, mask: Tensor | None, scale: Tensor | float | None = None
    ) -> None:
        group = forward.group
        if group not in self._open:
            self._close([each for each in self._open if each.joined is not None])
            self._open[group] = self._new_pool()
        self._open[group].add(row, tensor, mask, scale)
        self._rows.add(row, group, None)

    def _close(self, finished: list[Pass]) -> None:
        for forward in finished:
            self._tables.add(0, forward, self._open.pop(forward).deferred_table())

    @property
    def outcome(self) -> Outcome | None:
        """The best of any of its passes."""
        return next(iter(self._rows.by_outcome()), None)

    def table(self, *, keeps_evaluation: bool = False) -> MaybeDeferred | None:
        """Each row from the passes that count there. `keeps_evaluation` lets those fill a row that has no other."""
        self._close(list(self._open))
        tables = {outcome: values[0] for outcome, values in self._tables.by_outcome().items()}
        if len(tables) > 1 and not keeps_evaluation:
            tables.pop(Outcome.EVALUATION, None)
        return reduce(partial(apply, first_filled), tables.values()) if tables else None


def _unknown_like(rows: int, like: Tensor) -> Tensor:
    """Rows for tensors that have values which can't be read. No scope that holds one is shown, on any rank."""
    table = _empty_like(rows, like)
    table[:, Column.SIZE] = math.nan
    return table


def _empty_like(rows: int, table: Tensor) -> Tensor:
    return empty(rows, histograms=table.shape[1] > WIDTH, device=table.device)
