"""Where two runs first part."""

import math
import os
from numbers import Real

from lit_layerstats.comparison.result import RTOL, Comparison, Difference

__all__ = ["Comparison", "Difference", "compare_runs"]


def compare_runs(
    a: str | os.PathLike[str], b: str | os.PathLike[str], *, rtol: float = RTOL, overlap: bool = False
) -> Comparison:
    """Find where two runs first part. The result prints as a verdict.

    A value that only one run has, though both sampled its source, is a difference. So is a run that ends earlier.

    Args:
        a: A history's folder or a folder above it, as for `load_history`. `RUN@N` is the run as attempt N left it.
        b: The other run's.
        rtol: The largest relative gap that counts as agreement. With 0, every stored number must be equal.
        overlap: Compare only the steps that both runs have, so that their lengths may differ.

    Raises:
        FileNotFoundError: There is no history in or below one of the paths.
        ValueError: The runs have no number in common, or a path holds several runs.
    """
    from lit_layerstats.comparison.comparing import compare
    from lit_layerstats.storage.reader import Reader
    from lit_layerstats.storage.runs import the_run

    if isinstance(rtol, bool) or not isinstance(rtol, Real) or not 0 <= rtol < math.inf:
        raise ValueError(f"rtol must be a number of 0 or more, such as 1e-3; got {rtol!r}")
    if overlap not in (True, False):
        raise ValueError(f"overlap must be True or False; got {overlap!r}")
    return compare(Reader(the_run(a, "compare")), Reader(the_run(b, "compare")), float(rtol), overlap=overlap)
