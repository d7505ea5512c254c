"""One run against the baseline: the comparison's verdict as the page shows it, and the ratios of their numbers."""

import math
from typing import Any

import numpy as np

from lit_layerstats.history.comparison import Comparison, Difference, details_of, summary_of
from lit_layerstats.history.differences import ComparedRun, Pairing
from lit_layerstats.history.frames import Floats, Ints, Scalars
from lit_layerstats.history.reader import Reader
from lit_layerstats.report.grids import Grids

_NONFINITE = "nonfinite_frac"


def shown_verdict(comparison: Comparison, *, is_charted: bool) -> dict[str, Any]:
    """`is_charted` says whether the charts have the step at which the runs part."""
    lines = summary_of(comparison)
    if not is_charted:
        lines[0] += " That step is outside the charted ones."
    return {"lines": lines, "details": details_of(comparison)}


def shown_parting(first: Difference) -> dict[str, Any]:
    """Where "Show it" leads. A ratio can't show a value that is absent, zero, not finite or of the other sign."""
    a, b = first.a, first.b
    has_ratio = a is not None and b is not None and a != 0 and 0 < b / a < math.inf and first.statistic != _NONFINITE
    return {
        "step": first.step,
        "source": first.source,
        "scope": first.scope,
        "statistic": first.statistic,
        "hasRatio": has_ratio,
    }


def add_ratios(grids: Grids, baseline: Reader, other: Reader, shift: int, steps: Ints) -> None:
    """Fill the grids with the other run's statistics over the baseline's, at these steps of the baseline.

    `shift` is what the other's number for a step is over the baseline's. `nonfinite_frac` is no ratio but the greater
    of the two, by which the page marks the samples that have NaN or infinite values.
    """
    pairing = Pairing((ComparedRun(baseline, 0), ComparedRun(other, shift)))
    for pairs in pairing.pairs(steps):
        shared = [name for name in pairs.a if name in pairs.b and name != "size"]
        values = {name: _ratio(pairs.b[name], pairs.a[name]) for name in shared}
        if _NONFINITE in shared:
            values[_NONFINITE] = np.fmax(pairs.a[_NONFINITE], pairs.b[_NONFINITE])
        grids.add(pairing.catalog.series, pairs.series, pairs.steps, values)


def scalar_ratios(baseline: Scalars, other: Scalars, shift: int) -> Scalars:
    """The other run's scalars over the baseline's, at the steps that both have."""
    ratios = {}
    for name, (baseline_steps, baseline_values) in baseline.items():
        if name not in other:
            continue
        other_steps, other_values = other[name]
        steps, in_baseline, in_other = np.intersect1d(
            baseline_steps, other_steps - shift, assume_unique=True, return_indices=True
        )
        if len(steps):
            ratios[name] = steps, _ratio(other_values[in_other], baseline_values[in_baseline])
    return ratios


def _ratio(values: Floats, baseline: Floats) -> Floats:
    """Equal values give 1, even zeros. Over a baseline that isn't finite there is no ratio."""
    with np.errstate(all="ignore"):
        ratios = np.where(values == baseline, 1.0, values / baseline)
    return np.where(np.isfinite(baseline), ratios, np.nan)
