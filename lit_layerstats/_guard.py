"""The one boundary at which a failure of ours becomes a warning, so that training goes on."""

import logging
import os
import traceback
import warnings
from types import TracebackType

from lit_layerstats._warnings import FeatureOff, LayerStatsWarning

_LOG = logging.getLogger("lit_layerstats")


class Attempt:
    """One guarded piece of work. After the `with` block, `failed` says whether it raised."""

    __slots__ = ("_guard", "_work", "failed")

    def __init__(self, guard: "Guard", work: str) -> None:
        self._guard, self._work, self.failed = guard, work, False

    def __enter__(self) -> "Attempt":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        self._guard.report(self._work, error)
        self.failed = True
        return True


class Guard:
    """`with guard("writing the history"): ...` turns an exception into a warning.

    It owns the kinds of work that have failed in one run, and warns once for each.
    """

    def __init__(self) -> None:
        self._reported: set[str] = set()

    def __call__(self, work: str) -> Attempt:
        return Attempt(self, work)

    def report(self, work: str, error: Exception) -> None:
        if isinstance(error, LayerStatsWarning):  # The user has asked for warnings to raise.
            raise error
        if work in self._reported or isinstance(error, FeatureOff):
            return
        self._reported.add(work)
        _LOG.debug("%s failed", work, exc_info=error)
        place = traceback.extract_tb(error.__traceback__)[-1]
        warning = LayerStatsWarning(
            f"lit_layerstats: {work} failed with {traceback.format_exception_only(error)[-1].strip()} (at "
            f"{os.path.basename(place.filename)}:{place.lineno}). Training goes on; this is said only once. The "
            "traceback is this warning's __cause__, and goes to the logger 'lit_layerstats' at the level DEBUG"
        )
        warning.__cause__ = error
        warnings.warn(warning, stacklevel=3)
