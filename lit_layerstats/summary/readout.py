"""From summaries to the statistics that users see."""

import numpy as np
from torch import Tensor

from lit_layerstats.summary.buckets import Array, BucketCounts, histogram_statistics
from lit_layerstats.summary.table import WIDTH

STATISTICS = (
    "mean",
    "std",
    "min",
    "max",
    "absmax",
    "rms",
    "norm_l1",
    "norm_l2",
    "kurtosis",
    "zero_frac",
    "nonfinite_frac",
    "size",
)


def statistics(table: Tensor) -> dict[str, Array]:
    """Each statistic for each row of a CPU table, with those of the histograms if it has buckets."""
    rows = table.numpy()
    return statistics_of_columns(rows[:, :WIDTH].T, BucketCounts.of(rows) if rows.shape[1] > WIDTH else None)


def statistics_of_columns(columns: Array, buckets: BucketCounts | None = None) -> dict[str, Array]:
    """`columns` has the columns of a summary along its first dimension. With `buckets`, it has only one other.

    A row with no finite element gives NaN, but for its shares and size. An empty one gives 0, and `zero_frac` 1.
    """
    size, nonfinite, zeros, mean, m2, _, m4, low, high, abs_sum = columns
    count = size - nonfinite
    with np.errstate(all="ignore"):
        variance = m2 / np.maximum(count - 1, 1)
        rms = np.hypot(mean, np.sqrt(m2 / count))
        # Exact for small whole numbers, where the squares stay in range.
        squares = m2 + count * mean * mean
        absmax = np.maximum(np.abs(low), np.abs(high))
        # Only float64 data can push fourth powers out of float64's range; its kurtosis is then unknown.
        fourth = np.where((m4 > 1e-300) & (m4 < np.inf), m4, np.nan)
        described = {
            "mean": mean,
            "std": np.sqrt(variance),
            "min": low,
            "max": high,
            "absmax": absmax,
            "rms": rms,
            "norm_l1": abs_sum,
            "norm_l2": np.where((squares > 1e-300) & (squares < np.inf), np.sqrt(squares), rms * np.sqrt(count)),
            "kurtosis": np.where(variance > 0, fourth / count / variance / variance - 3, 0.0),
        }
        if buckets is not None:
            described |= histogram_statistics(buckets, np.maximum(np.maximum(low, -high), 0), absmax)
        found = np.where(count > 0, list(described.values()), np.where(size > 0, np.nan, 0.0))
        values = dict(zip(described, found, strict=True))
        values["zero_frac"] = np.where(size > 0, zeros / size, 1.0)
        values["nonfinite_frac"] = nonfinite / np.maximum(size, 1)
        values["size"] = size.copy()
    return {name: values.pop(name) for name in STATISTICS} | values
