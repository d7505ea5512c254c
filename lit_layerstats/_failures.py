"""This package's one warning category, and the boundary at which its own failures become warnings."""

import logging
import os
import sys
import traceback
import warnings
from types import TracebackType
from typing import Any

_LOG = logging.getLogger("lit_layerstats")
# The packages whose lines say little to a user whose own code has called them.
_LIBRARIES = sys.stdlib_module_names | {"lit_layerstats", "numpy", "torch"}
_SHOWN: dict[Any, Any] = {}


class LayerStatsWarning(UserWarning):
    r"""The category of all of this package's warnings, so that you can filter them.

    Such a warning is a finding, or says that something couldn't be measured or stored. Training goes on.

    Example:
        This hides the warning of one finding. The finding is still in `monitor.findings` and in the report.

        >>> import warnings
        >>> from lit_layerstats import LayerStatsWarning
        >>> warnings.filterwarnings("ignore", message=r".*\[dead_units\]", category=LayerStatsWarning)
    """


class FeatureOff(RuntimeError):
    """Some work needs a private part of torch that has changed. The user has been warned of that already."""


def warn(message: str) -> None:
    """By default Python shows the same message only once in a process."""
    _issue(LayerStatsWarning(f"lit_layerstats: {message}"), _SHOWN)


def warn_again(message: str) -> None:
    """For what is news in each run, even if an earlier one had the same words."""
    _issue(LayerStatsWarning(f"lit_layerstats: {message}"))


def _issue(warning: LayerStatsWarning, shown: dict[Any, Any] | None = None) -> None:
    """As `warnings.warn`, but shown without a line of our source, which would tell the user nothing."""
    format_others = warnings.formatwarning

    def format_warning(message: Warning | str, category: type[Warning], *place: Any, **named: Any) -> str:
        if message is warning:
            return f"{category.__name__}: {message}\n"
        return format_others(message, category, *place, **named)

    warnings.formatwarning = format_warning
    try:
        warnings.warn_explicit(warning, LayerStatsWarning, "<lit_layerstats>", 0, module=__name__, registry=shown)
    finally:
        warnings.formatwarning = format_others


class WarnOnce:
    """Warns once per topic, so that a condition that lasts a whole run is reported a single time."""

    def __init__(self, *, silent: bool = False) -> None:
        self._silent = silent
        self._topics: set[str] = set()

    def __call__(self, topic: str, message: str, *, explains: tuple[str, ...] = ()) -> None:
        """`explains` are topics that follow from this one, and so need no warning of their own."""
        if topic not in self._topics:
            self._topics.update((topic, *explains))
            if not self._silent:
                warn_again(message)


class Attempt:
    """One guarded piece of work. After the `with` block, `failed` says whether it raised."""

    __slots__ = ("_guard", "_work", "failed")

    def __init__(self, guard: "Guard", work: str) -> None:
        self._guard = guard
        self._work = work
        self.failed = False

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

    def report(self, work: str, error: Exception, *, outcome: str = "") -> None:
        """`outcome` says what follows from the failure, if it is more than that the work wasn't done."""
        if isinstance(error, LayerStatsWarning):  # The user has asked for warnings to raise.
            raise error
        if work in self._reported or isinstance(error, FeatureOff):
            return
        self._reported.add(work)
        _LOG.debug("%s failed", work, exc_info=error)
        warning = LayerStatsWarning(
            f"lit_layerstats: {work} failed with {traceback.format_exception_only(error)[-1].strip()} (at "
            f"{_place_of(error)}). {outcome}Training goes on; this is said only once. "
            "The traceback is this warning's __cause__, and goes to the logger 'lit_layerstats' at the level DEBUG"
        )
        warning.__cause__ = error
        _issue(warning)


def _place_of(error: Exception) -> str:
    """The user's innermost line, if their code led to the error, and otherwise the line that raised."""
    frames = list(traceback.walk_tb(error.__traceback__))
    place = frames[-1]
    for frame, line in frames:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _LIBRARIES:
            place = frame, line
    frame, line = place
    return f"{os.path.basename(frame.f_code.co_filename)}:{line}"
