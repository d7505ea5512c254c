"""Merges tables that lie on many ranks by one maximum and one sum, whose sizes don't depend on the number of ranks.

The maximum gives each row's extremes, and a pivot: the greatest of the ranks' means. The sum then adds up powers of
`x - pivot`. The pivot is the mean of some of the data, so moving the sums to the pooled mean loses at most a factor of
the number of elements, which float64 has to spare.
"""

import math

import torch
from torch import Tensor

from lit_layerstats.summary.table import WIDTH

# How many numbers of each row go into the maximum, and into the sum.
EXTREMES = 3
SUMS = 8


def extremes_of(table: Tensor) -> Tensor:
    """[rows, EXTREMES], to be merged by their maximum."""
    size, nonfinite, _, mean, _, _, _, low, high, _ = table[:, :WIDTH].unbind(1)
    return torch.stack([-low, high, mean.masked_fill(size == nonfinite, -math.inf)], 1)


def sums_of(table: Tensor, extremes: Tensor) -> Tensor:
    """[rows, SUMS], to be added up, given the merged `extremes`."""
    size, nonfinite, zeros, mean, m2, m3, m4, _, _, abs_sum = table[:, :WIDTH].unbind(1)
    count = size - nonfinite
    d = (mean - extremes[:, 2]).masked_fill_(count == 0, 0)
    nd2 = count * d * d
    powers = [count * d, m2 + nd2, m3 + d * (3 * m2 + nd2), m4 + d * (4 * m3 + d * (6 * m2 + nd2))]
    return torch.stack([size, nonfinite, zeros, abs_sum, *powers], 1)


def table_from(sums: Tensor, extremes: Tensor) -> Tensor:
    size, nonfinite, zeros, abs_sum, s1, s2, s3, s4 = sums.unbind(1)
    low, high, count = -extremes[:, 0], extremes[:, 1], size - nonfinite
    e = s1 / count.clamp(min=1)
    mean = (extremes[:, 2] + e).clamp(low, high).masked_fill_(count == 0, 0)
    m2 = (s2 - e * s1).clamp_(min=0)
    m3 = s3 - e * (3 * s2 - 2 * e * s1)
    m4 = (s4 - e * (4 * s3 - e * (6 * s2 - 3 * e * s1))).clamp_(min=0)
    return torch.stack([size, nonfinite, zeros, mean, m2, m3, m4, low, high, abs_sum], 1)
