"""What one sampled step showed, on the host: the input of loggers, history and checks."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from lit_layerstats.layout.types import Scope

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class SourceStats:
    """The statistics of one source, as arrays with one entry per scope.

    `scopes` comes from the layout and is the same at every step. A scope with nothing in it at this step has a `size`
    of 0, and its other entries mean nothing. A statistic that wasn't measured is not in `values`; `ratio` is NaN
    where it is absent.
    """

    scopes: tuple[Scope, ...]
    values: Mapping[str, Floats]
    histograms: Floats | None = None


@dataclass(frozen=True)
class Snapshot:
    """All sources at one step, merged over ranks and micro-batches."""

    step: int
    sources: Mapping[str, SourceStats] = field(default_factory=dict)
    """By the name in keys: `weight`, `grad`, `update`, `act`, `act_grad`, and each optimizer state's own."""
