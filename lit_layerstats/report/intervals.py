"""A mean with its 95% interval."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np


@dataclass(frozen=True)
class Estimate:
    n: int
    mean: float
    std: float | None
    """With n - 1; None for one value."""
    margin: float | None
    """Half the width of Student's 95% interval."""
    interval: tuple[float, float] | None
    """That interval, less what lies outside the values that are possible."""


def estimate(values: Sequence[float], possible: tuple[float, float] = (-math.inf, math.inf)) -> Estimate:
    if len(values) == 1:
        return Estimate(1, values[0], None, None, None)
    mean, std = statistics.fmean(values), statistics.stdev(values)
    margin = _t_quantile(len(values) - 1) * std / len(values) ** 0.5
    return Estimate(len(values), mean, std, margin, (max(mean - margin, possible[0]), min(mean + margin, possible[1])))


@cache
def _t_quantile(freedom: int) -> float:
    """With t = sqrt(freedom) tan(angle), the density is a power of the angle's cosine. SciPy is no dependency."""
    angles = np.linspace(0, math.pi / 2, 200_001)
    density = np.cos(angles) ** (freedom - 1)
    mass = np.append(0, np.cumsum(density[1:] + density[:-1]))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, angles))
