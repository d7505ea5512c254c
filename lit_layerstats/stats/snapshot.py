"""What one sampled step showed: how tensors' summaries roll up into scopes, and how scopes flatten into keys."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import compress
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lit_layerstats._scopes import MODULE
from lit_layerstats.layout import format_key
from lit_layerstats.layout.types import Detail, Layout, Scope
from lit_layerstats.summary import HISTOGRAM_STATISTICS, STATISTICS, WIDTH, HostGroups, statistics_of_columns
from lit_layerstats.summary.buckets import BucketCounts

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Position = tuple[int, int] | tuple[None, None]
"""The epoch and the batch's number in it, where the loop knows them."""
StatSelection = Literal["all"] | Collection[str] | None
_Result = TypeVar("_Result")

# Tables are rolled up together until they have this many rows, which keeps the work within a CPU's cache.
_ROWS_AT_ONCE = 4096
# The statistics of a summary that a single layer logs by default, beside those from histograms and a source's own.
_BRIEF = ("rms", "absmax", "nonfinite_frac")
_OF_SUMMARIES = (*STATISTICS, *HISTOGRAM_STATISTICS)


class _Itself:
    """Compares by identity, since hashing thousands of scopes would cost as much as the work that is saved."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other.value is self.value


def by_identity(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """`lru_cache` for a function whose first argument is a tuple of scopes."""

    @lru_cache(maxsize=32)
    def cached(first: _Itself, *others: Any) -> _Result:
        return function(first.value, *others)

    return lambda first, *others: cached(_Itself(first), *others)


@by_identity
def _shown_at(scopes: tuple[Scope, ...], detail: Detail) -> tuple[NDArray[np.intp], list[str]]:
    rows = [row for row, scope in enumerate(scopes) if scope.is_shown_at(detail)]
    return np.array(rows, np.intp), [scopes[row].name for row in rows]


@by_identity
def rows_by_name(scopes: tuple[Scope, ...]) -> dict[str, int]:
    return {scope.name: row for row, scope in enumerate(scopes)}


@dataclass(frozen=True)
class SourceStats:
    """The statistics of one source, as arrays with one entry per scope.

    `scopes` comes from the layout and is the same at every step. A scope with nothing in it at this step has a `size`
    of 0, and its other entries mean nothing. A statistic that wasn't measured is not in `values`. One that is no part
    of a summary, such as `ratio`, is NaN where it is absent.
    """

    scopes: tuple[Scope, ...]
    values: Mapping[str, Floats]
    histograms: BucketCounts | None = None
    logged: tuple[str, ...] | None = None
    """The statistics that every scope logs, unless `stats=` names some of them. With None, `stats=` alone decides."""

    def shown_at(self, detail: Detail) -> tuple[NDArray[np.intp], list[str]]:
        """The rows and names of the scopes down to `detail`."""
        return _shown_at(self.scopes, detail)


@dataclass(frozen=True)
class StepScalars:
    """Each step since the sample before, up to this one. A number that isn't known is NaN."""

    steps: range
    loss: Floats
    """The mean over micro-batches and ranks."""
    is_nonfinite: Flags
    lr: Floats
    """The largest."""
    scale: Floats
    """The loss scale with which the step began."""
    epoch: Floats
    batch_idx: Floats
    """Of the first micro-batch whose loss isn't finite, or else of the last one."""
    rank: Floats
    """The one that had that loss."""

    def position(self, step: int) -> Position:
        index = step - self.steps.start
        if step not in self.steps or math.isnan(self.epoch[index]):
            return None, None
        return int(self.epoch[index]), int(self.batch_idx[index])


@dataclass(frozen=True)
class OptimizerInfo:
    """How a step's optimizers were set. Arrays have an entry for each of the layout's tensors."""

    count: int
    is_loss_scaled: bool
    lr: Floats
    """NaN where it isn't known."""
    full_lr: Floats
    """The learning rate that its schedule, if it has one, takes as 100%."""
    weight_decay: Floats
    is_coarse: Flags
    """Updated in fewer than 32 bits."""
    is_searched: Flags
    """Its optimizer finds the length of each step by trying it."""
    is_annealed: Flags
    """Its optimizer starts with long steps and shortens them by itself, as Adagrad and RMSprop do."""
    is_orthogonalised: Flags
    """Its optimizer spreads each step evenly over a matrix's directions, as Muon does."""
    holds_only_frozen: bool = False
    """Whether the optimizers hold tensors of the model, and none of all that they hold requires a gradient."""


@dataclass(frozen=True)
class StepInfo:
    """What became of each of the layout's tensors in a step."""

    layout: Layout
    stepped: Flags
    """Trainable, and owned by an optimizer that was asked to step."""
    unowned: Flags
    """Trainable, and owned by no optimizer."""
    idle: Flags
    """Trainable, and owned by an optimizer that didn't step."""
    resting: Flags
    """Idle, and that optimizer showed no sign of a step since the sample before."""
    has_gradient: Flags
    optimizer: OptimizerInfo


@dataclass(frozen=True)
class ForwardPass:
    """What `act` shows besides the outputs' statistics."""

    entry: Mapping[str, float]
    """The statistics of the first hidden layer's input."""
    order: Floats
    """For each of the layout's outputs, its place in the forward pass, from 1; 0 or less where that isn't known."""


@dataclass(frozen=True)
class Snapshot:
    """All sources at one step, merged over ranks and micro-batches."""

    step: int
    sources: Mapping[str, SourceStats] = field(default_factory=dict)
    """By the name in keys: `weight`, `grad`, `update`, `act`, and so on, and each optimizer state's own."""
    info: StepInfo | None = None
    is_logged: bool = False
    is_scheduled: bool = False
    """False for a step that was sampled only so that the checks see it."""
    unlogged: Mapping[str, SourceStats] = field(default_factory=dict)
    """Like `sources`, for those that only the checks have asked for."""
    results: Mapping[type, Any] = field(default_factory=dict)
    """What each source has for the checks, by its class."""
    scalars: StepScalars | None = None
    has_raised: bool = False
    """Whether an exception ended the step."""

    @property
    def run_order(self) -> tuple[str, ...]:
        """The scopes of `act` in the order in which they first gave an output on rank 0, so a sublayer comes before
        its layer. One that didn't run is left out, and so are all where `act` isn't read.
        """
        forward = next((each for each in self.results.values() if isinstance(each, ForwardPass)), None)
        if self.info is None or forward is None:
            return ()
        outputs = self.info.layout.outputs
        return tuple(outputs[row].scope for row in np.argsort(forward.order).tolist() if forward.order[row] > 0)

    def filled(self, source: str, statistic: str = "size") -> set[str]:
        """The scopes in which a statistic of a source is over 0."""
        if (stats := self.sources.get(source)) is None:
            return set()
        return {stats.scopes[row].name for row in np.flatnonzero(stats.values[statistic] > 0).tolist()}

    def has(self, source: str, statistic: str) -> bool:
        values = self.sources[source].values if source in self.sources else {}
        return statistic in values and not np.isnan(values[statistic]).all()


@by_identity
def _groups(scopes: tuple[Scope, ...]) -> HostGroups:
    return HostGroups([scope.members for scope in scopes])


def roll_up(table: Tensor, scopes: tuple[Scope, ...]) -> SourceStats:
    """Merge the rows of a CPU table into `scopes`."""
    return roll_up_many([table.numpy()], scopes)[0]


def roll_up_many(tables: Sequence[Floats], scopes: tuple[Scope, ...]) -> list[SourceStats]:
    """`roll_up` for tables of the same rows, such as those of many steps, in little more time than for one."""
    groups = _groups(scopes)
    at_once = max(1, _ROWS_AT_ONCE // max(1, len(tables[0])))
    found = []
    for start in range(0, len(tables), at_once):
        some = tables[start : start + at_once]
        merged = groups.merge(np.stack([table[:, :WIDTH].T for table in some], 1))
        columns = statistics_of_columns(merged)
        for index, (table, *own) in enumerate(zip(some, *columns.values(), strict=True)):
            if table.shape[1] == WIDTH:
                found.append(SourceStats(scopes, dict(zip(columns, own, strict=True))))
            else:
                of_rows = BucketCounts.of(table)
                histograms = BucketCounts(of_rows.buckets, groups.add_counts(of_rows.counts))
                found.append(SourceStats(scopes, statistics_of_columns(merged[:, index], histograms), histograms))
    return found


def roll_up_update(update: Tensor, weights_before: Tensor, scopes: tuple[Scope, ...]) -> SourceStats:
    return with_ratio(roll_up(update, scopes), roll_up(weights_before[:, :WIDTH], scopes))


def with_ratio(stats: SourceStats, weights_before: SourceStats) -> SourceStats:
    """The statistics of a change, with `ratio` wherever the weights were not all 0."""
    norm = weights_before.values["norm_l2"]
    ratio = np.divide(stats.values["norm_l2"], norm, out=np.full_like(norm, np.nan), where=norm > 0)
    return replace(stats, values={**stats.values, "ratio": ratio})


@by_identity
def _members(scopes: tuple[Scope, ...]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    lengths = np.array([len(scope.members) for scope in scopes], np.intp)
    return np.array([row for scope in scopes for row in scope.members], np.intp), lengths.cumsum() - lengths


def without_scopes_of(rows: Flags, stats: SourceStats) -> SourceStats:
    """The scopes that hold one of these tensors are empty, since a total of the others would pass for the whole."""
    return only_scopes(reduce_by_scope(np.add, rows.astype(float), stats.scopes) == 0, stats) if rows.any() else stats


def only_scopes(is_kept: Flags, stats: SourceStats) -> SourceStats:
    values = {name: np.where(is_kept, column, np.nan) for name, column in stats.values.items()}
    return replace(stats, values=values | {"size": stats.values["size"] * is_kept})


def reduce_by_scope(how: np.ufunc, numbers: Floats, scopes: tuple[Scope, ...]) -> Floats:
    """For numbers that aren't summaries, with one for each tensor along their last dimension."""
    rows, starts = _members(scopes)
    reduced: Floats = how.reduceat(numbers[..., rows], starts, -1)
    return reduced


class Key(NamedTuple):
    scope: str
    source: str
    statistic: str


class _Keys(NamedTuple):
    """Every key that a source may have, and for each where its value stands and when it is left out."""

    names: list[str]
    rows: NDArray[np.intp]
    columns: NDArray[np.intp]
    hides_nan: Flags
    hides_zero: Flags


@by_identity
def _keys(
    scopes: tuple[Scope, ...],
    source: str,
    chosen: tuple[str, ...],
    detail: Detail,
    prefix: str,
    is_brief: bool,
    taken: frozenset[str],
) -> _Keys:
    names = []
    entries = []
    for row, scope in enumerate(scopes):
        if not scope.is_shown_at(detail):
            continue
        stem = _stem(prefix, scope.name, source, taken)
        is_short = is_brief and scope.detail != "global"
        brief = (*_BRIEF, "norm_l2") if scope.name.startswith(MODULE) else _BRIEF
        for column, name in enumerate(chosen):
            if not is_short or name in brief or name not in STATISTICS:
                names.append(stem + name)
                entries.append((row, column, name not in _OF_SUMMARIES, is_short and name == "nonfinite_frac"))
    rows, columns, hides_nan, hides_zero = np.array(entries, np.intp).reshape(-1, 4).T
    return _Keys(names, rows, columns, hides_nan > 0, hides_zero > 0)


def flatten(
    sources: Mapping[str, SourceStats],
    *,
    detail: Detail,
    stats: StatSelection = "all",
    prefix: str = "",
    taken: frozenset[str] = frozenset(),
) -> dict[str, float]:
    """The keys and values of every non-empty scope down to `detail`.

    With `stats=None`, global scopes get every statistic and the others a brief set. `taken` has the names of the
    tensors' scopes: where one is `head/logits`, the source of that name is written `head/logits_`.
    """
    flat: dict[str, float] = {}
    for source, measured in sources.items():
        offered = measured.logged or measured.values
        is_fixed = measured.logged is not None
        named = tuple(name for name in offered if stats is None or stats == "all" or name in stats)
        if chosen := named or measured.logged:
            is_brief = stats is None and not is_fixed
            keys = _keys(measured.scopes, source, chosen, detail, prefix, is_brief, taken if is_fixed else frozenset())
            values = np.array([measured.values[name] for name in chosen])[keys.columns, keys.rows]
            is_hidden = (keys.hides_nan & np.isnan(values)) | (keys.hides_zero & (values == 0))
            is_shown = (measured.values["size"][keys.rows] != 0) & ~is_hidden
            flat.update(zip(compress(keys.names, is_shown.tolist()), values[is_shown].tolist(), strict=True))
    return flat


def parse_key(sources: Mapping[str, SourceStats], key: str, taken: frozenset[str]) -> Key | None:
    """What a key of `flatten`, without a prefix, stands for. It takes the same time for any number of tensors."""
    stem, _, statistic = key.rpartition("/")
    for source, measured in reversed(list(sources.items())):
        if statistic not in (measured.logged or measured.values):
            continue
        own_taken = frozenset() if measured.logged is None else taken
        for scope in (stem, stem.removesuffix(f"/{source}"), stem.removesuffix(f"/{source}_")):
            if _stem("", scope, source, own_taken) == f"{stem}/" and scope in rows_by_name(measured.scopes):
                return Key(scope, source, statistic)
    return None


def value_of(sources: Mapping[str, SourceStats], key: Key) -> float | None:
    """None where `flatten` would leave the key out."""
    measured = sources[key.source]
    row = rows_by_name(measured.scopes)[key.scope]
    value = float(measured.values[key.statistic][row])
    is_absent = measured.values["size"][row] == 0 or (math.isnan(value) and key.statistic not in _OF_SUMMARIES)
    return None if is_absent else value


def _stem(prefix: str, scope: str, source: str, taken: frozenset[str]) -> str:
    return format_key(prefix, scope, f"{source}_" if f"{scope}/{source}" in taken else source, "")
