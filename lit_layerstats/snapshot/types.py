"""What one sampled step showed, on the host: the input of loggers, history and checks."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from lit_layerstats.layout.types import Detail, Layout, Scope
from lit_layerstats.snapshot.caching import by_identity
from lit_layerstats.snapshot.evidence import BatchFault, Load, LossGraph, Modes, Replicas, Stray, Trail, UnitCount
from lit_layerstats.snapshot.evidence import Flags as Flags
from lit_layerstats.snapshot.evidence import Floats as Floats
from lit_layerstats.summary.buckets import BucketCounts


@by_identity
def _shown_at(scopes: tuple[Scope, ...], detail: Detail) -> tuple[NDArray[np.intp], list[str]]:
    rows = [row for row, scope in enumerate(scopes) if scope.is_shown_at(detail)]
    return np.array(rows, np.intp), [scopes[row].name for row in rows]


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
class Facts:
    """What the checks need besides statistics. Arrays have an entry for each of the layout's tensors."""

    layout: Layout
    first_step: int
    """The number of a run's first step."""
    stepped: Flags
    """Trainable, and owned by an optimizer that was asked to step."""
    unowned: Flags
    """Trainable, and owned by no optimizer."""
    idle: Flags
    """Trainable, and owned by an optimizer that didn't step."""
    resting: Flags
    """Idle, and that optimizer showed no sign of a step since the sample before."""
    has_gradient: Flags
    is_coarse: Flags
    """Updated in fewer than 32 bits."""
    lr: Floats
    full_lr: Floats
    """The learning rate that its schedule, if it has one, takes as 100%."""
    weight_decay: Floats
    is_searched: Flags
    """Its optimizer finds the length of each step by trying it."""
    is_annealed: Flags
    """Its optimizer starts with long steps and shortens them by itself, as Adagrad does."""
    optimizers: int
    """How many there are."""
    is_loss_scaled: bool
    has_scale_collapsed: bool
    is_loss_nonfinite: bool
    before: Mapping[str, Floats] | None = None
    """The statistics of the trainable weights before the step, where `update` is read."""
    entry: Mapping[str, float] = field(default_factory=dict)
    """The statistics of the first hidden layer's input, where `act` is read."""
    forward_order: Floats | None = None
    """For each of the layout's outputs, its place in the forward pass, from 1; 0 or less where that isn't known."""
    spoilt_inputs: Floats | None = None
    """For each of the layout's outputs, over 0 where its module was given a NaN or an infinity."""
    units: tuple[UnitCount, ...] = ()
    batch_faults: tuple[BatchFault, ...] = ()
    # The rest is measured on probes, and is None or empty on other steps.
    graph: LossGraph | None = None
    stray: Stray | None = None
    modes: Modes | None = None
    never_cleared: Flags | None = None
    """Every backward pass since the step before began with a gradient in place."""
    replicas: Replicas | None = None
    saturated: Floats | None = None
    """The share of flat outputs of the tanh or sigmoid after each weight; NaN where there is none."""
    loads: tuple[Load, ...] = ()
    spread_sites: tuple[tuple[str, bool], ...] = ()
    """For each scope of `spread` its module, and whether one loss depends on several calls of that."""


@dataclass(frozen=True)
class Snapshot:
    """All sources at one step, merged over ranks and micro-batches."""

    step: int
    sources: Mapping[str, SourceStats] = field(default_factory=dict)
    """By the name in keys: `weight`, `grad`, `update`, `act`, and so on, and each optimizer state's own."""
    facts: Facts | None = None
    is_logged: bool = False
    is_scheduled: bool = False
    """False for a step that was sampled only so that the checks see it."""
    evidence: Mapping[str, SourceStats] = field(default_factory=dict)
    """Like `sources`, for those that only the checks have asked for. They aren't logged."""
    trail: Trail | None = None
    has_raised: bool = False
    """Whether an exception ended the step."""

    @property
    def run_order(self) -> tuple[str, ...]:
        """The scopes of `act` in the order in which they first gave an output on rank 0, so a sublayer comes before
        its layer. One that didn't run is left out, and so are all where `act` isn't read.
        """
        if self.facts is None or (places := self.facts.forward_order) is None:
            return ()
        outputs = self.facts.layout.outputs
        return tuple(outputs[row].scope for row in np.argsort(places).tolist() if places[row] > 0)

    def filled(self, source: str, statistic: str = "size") -> set[str]:
        """The scopes in which a statistic of a source is over 0."""
        if (stats := self.sources.get(source)) is None:
            return set()
        return {stats.scopes[row].name for row in np.flatnonzero(stats.values[statistic] > 0).tolist()}

    def has(self, source: str, statistic: str) -> bool:
        values = self.sources[source].values if source in self.sources else {}
        return statistic in values and not np.isnan(values[statistic]).all()
