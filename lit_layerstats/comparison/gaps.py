"""How far apart two runs' statistics are, without the rounding noise that another order of sums brings."""

import numpy as np

from lit_layerstats.comparison.extent import Ints
from lit_layerstats.comparison.pairs import Flags, Floats, Pairs
from lit_layerstats.storage.history_format import HISTOGRAM_STATISTICS
from lit_layerstats.storage.series import OUTPUT_SOURCES, Series

# Rounding moves these far more than it moves the tensor, or they say no more than another statistic does.
_EXACT_ONLY = {"std", "absmax", "norm_l1", "norm_l2", "kurtosis", "zero_frac", *HISTOGRAM_STATISTICS}
# These lie within a few units of 0, where a relative gap means nothing.
_NEAR_ZERO = ("_frac", "load", "load_max", "similarity", "entropy", "entropy_min", "logit_max", "log_z")
_SCALES = {"mean": "rms", "min": "absmax", "max": "absmax"}
# A gradient that is under this share of `rtol`, beside the model's, is rounding noise.
_NOISE = 1e-2
# A history of version 0.1 has more digits of a single tensor's sums than a later one.
_STORED_ROUNDING = 2.0**-24


def largest_gaps(pairs: Pairs, series: list[Series], rtol: float) -> tuple[Floats, Ints, list[str]]:
    """For each pair its largest gap, and the place of that statistic among the names."""
    names = [name for name in pairs.a if name in pairs.b and name != "size" and not (rtol and name in _EXACT_ONLY)]
    names.sort(key=lambda name: name != "rms")
    is_bias = np.array([each.component == "bias" for each in series])[pairs.series]
    is_tensor = np.array([each.detail == "tensor" for each in series])[pairs.series]
    gaps = np.zeros((len(names), len(pairs.steps)))
    for row, name in enumerate(names):
        a, b, scale = pairs.a[name], pairs.b[name], _SCALES.get(name, name)
        scale = scale if scale in pairs.a and scale in pairs.b else name
        floor = 1.0 if name.endswith(_NEAR_ZERO) else 0.0
        gaps[row] = relative_gap(a, b, np.fmax(np.fmax(abs(pairs.a[scale]), abs(pairs.b[scale])), floor))
        gaps[row][is_tensor & (gaps[row] < _STORED_ROUNDING)] = 0
        if name == "nonfinite_frac":
            gaps[row][(a > 0) != (b > 0)] = np.inf
        # A third of a fused attention's bias has no true gradient, and Adam turns the noise in it into steps.
        if name == "mean" and rtol:
            gaps[row][is_bias] = 0
    if not names:
        return np.zeros(len(pairs.steps)), np.zeros(len(pairs.steps), np.int64), ["size"]
    # `rms` is the easiest to read, so it is named wherever it shows about as much as any other.
    chosen = np.where((gaps[0] > rtol) & (gaps[0] >= gaps.max(0) / 3), 0, gaps.argmax(0))
    return np.take_along_axis(gaps, chosen[None], 0)[0], chosen, names


def relative_gap(a: Floats, b: Floats, scale: Floats) -> Floats:
    """0 where either is missing."""
    with np.errstate(all="ignore"):
        return np.where((a == b) | np.isnan(a) | np.isnan(b), 0.0, np.nan_to_num(abs(a - b) / scale, nan=np.inf))


def is_noise(pairs: Pairs, series: list[Series], rtol: float) -> Flags:
    """The rows of a tensor whose gradient is 0 in theory, like a key's bias or a bias before a batch norm."""
    is_gradient = np.array([each.source == "grad" for each in series])[pairs.series]
    is_model = is_gradient & np.array([each.scope == "model" for each in series])[pairs.series]
    if not is_model.any() or "rms" not in pairs.a or "rms" not in pairs.b:
        return np.zeros(len(pairs.steps), np.bool_)
    rms = np.maximum(pairs.a["rms"], pairs.b["rms"])
    whole = np.interp(pairs.steps, pairs.steps[is_model], np.minimum(pairs.a["rms"], pairs.b["rms"])[is_model])
    is_tiny = is_gradient & (rms < _NOISE * min(rtol, 0.1) * whole)
    tiny, sound = (np.unique(pairs.series[rows]).tolist() for rows in (is_tiny & (rms > 0), is_gradient & ~is_tiny))
    noisy = {series[place].scope for place in set(tiny) - set(sound)}
    is_its_row = np.array([each.scope in noisy and each.source not in OUTPUT_SOURCES for each in series])
    found: Flags = is_its_row[pairs.series] | (is_tiny & (rms > 0))
    return found


def holds_other_tensors(pairs: Pairs, series: list[Series]) -> Flags:
    """The rows of a pool that has more tensors or layers in one run than in the other."""
    is_pool = [s.detail == "global" or (s.detail == "layer" and s.source not in OUTPUT_SOURCES) for s in series]
    is_pool = [pool and each.source != "recorded" for pool, each in zip(is_pool, series, strict=True)]
    found: Flags = np.array(is_pool)[pairs.series] & (pairs.a["size"] != pairs.b["size"])
    return found


def is_estimate(pairs: Pairs, series: list[Series], *, are_sharded_alike: bool) -> Flags:
    """The rows that may have been estimated from other elements in the one run than in the other."""
    source = np.array([each.source for each in series])[pairs.series]
    a, b = (np.isnan(own.get("max", pairs.steps * np.nan) + 0) & (own.get("rms", 0) >= 0) for own in (pairs.a, pairs.b))
    found: Flags = (source == "update") & (a != b if are_sharded_alike else a | b)
    return found if are_sharded_alike else found | (source == "drift")
